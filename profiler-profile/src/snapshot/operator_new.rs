//! Recognises C++'s replaceable global allocation functions.

/// The mangled parameters that may follow the size or the pointer, in this order.
const OPTIONAL: [&str; 3] = ["St11align_val_t", "RKSt9nothrow_t", "12__hot_cold_t"];

/// The linkage name of each overload that begins with one of `starts`.
pub fn operator_overloads(starts: &[&str]) -> Vec<String> {
    let mut names = Vec::from_iter(starts.iter().map(|&it| it.to_owned()));
    for more in OPTIONAL {
        names = names.into_iter().flat_map(|name| [name.clone(), name + more]).collect();
    }
    names
}

pub fn operators_new() -> Vec<String> {
    operator_overloads(&["_Znwm", "_Znam"])
}

/// Whether a linkage name is a standard overload of `::operator new` or `::operator new[]`.
///
/// Placement and class-specific forms are ordinary code to the compiler, and so they are here.
pub fn is_operator_new(linkage_name: &str) -> bool {
    let Some(rest) = linkage_name.strip_prefix("_Znwm").or(linkage_name.strip_prefix("_Znam"))
    else {
        return false;
    };
    // Compilers append `.part.0` and the like, and symbol tables `@VERSION`.
    let parameters = rest.split(['.', '@']).next().unwrap_or(rest);
    OPTIONAL
        .iter()
        .fold(parameters, |rest, optional| rest.strip_prefix(optional).unwrap_or(rest))
        .is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn standard_overloads_are_recognised() {
        for name in [
            "_Znwm",
            "_Znam",
            "_ZnwmRKSt9nothrow_t",
            "_ZnamSt11align_val_t",
            "_ZnwmSt11align_val_tRKSt9nothrow_t12__hot_cold_t",
            "_Znwm.part.0",
            "_Znwm@@GLIBCXX_3.4",
        ] {
            assert!(is_operator_new(name), "{name}");
        }
    }

    #[test]
    fn the_list_has_all_sixteen() {
        let names = std::collections::BTreeSet::from_iter(operators_new());
        assert_eq!(names.iter().filter(|name| is_operator_new(name)).count(), 16);
    }

    #[test]
    fn placement_and_class_forms_are_not() {
        for name in ["_ZnwmPv", "_ZnamPv", "_ZnwmR5Arena", "_ZN4NodenwEm", "_ZdlPv", "malloc"] {
            assert!(!is_operator_new(name), "{name}");
        }
    }
}
