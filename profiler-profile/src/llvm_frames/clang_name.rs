//! The name that a function has when clang reads the profile, before any pass has cloned it.

use std::borrow::Cow;

use crate::symbolize::demangle;

pub fn clang_name(name: &str, from_gcc: bool) -> Cow<'_, str> {
    if from_gcc {
        let name = name.split_once('.').map_or(name, |(uncloned, _)| uncloned);
        return base_object_form(name).map_or(name.into(), Cow::Owned);
    }
    name.split_once(".memprof.").map_or(name.into(), |(before, after)| {
        [before, after.trim_start_matches(|c: char| c.is_ascii_digit())].concat().into()
    })
}

/// g++ names an inlined constructor `C4` and a destructor `D4`. clang has their bodies in `C2`, `D2`.
fn base_object_form(name: &str) -> Option<String> {
    // A few tries are enough for real names, and they bound the cost of a crafted one.
    let mut places = name.match_indices("C4").chain(name.match_indices("D4")).take(8);
    places.find_map(|(at, _)| {
        let other = [&name[..=at], "2", &name[at + 2..]].concat();
        // Anywhere else, the digit is part of an identifier or its length.
        (demangle(&other) == demangle(name)).then_some(other)
    })
}

#[cfg(test)]
mod tests {
    use super::clang_name;

    #[test]
    fn only_the_suffixes_of_clones_are_removed() {
        assert_eq!(clang_name("_Z1fv.memprof.12", false), "_Z1fv");
        assert_eq!(clang_name("_ZL1fv.__uniq.7.memprof.1.llvm.5", false), "_ZL1fv.__uniq.7.llvm.5");
        assert_eq!(clang_name("_ZL1fv.__uniq.7", false), "_ZL1fv.__uniq.7");
        assert_eq!(clang_name("_ZL1fv.constprop.0.isra.0", true), "_ZL1fv");
    }

    #[test]
    fn only_constructors_and_destructors_change_their_form() {
        assert_eq!(clang_name("_ZN3RC4C4Ev", true), "_ZN3RC4C2Ev");
        assert_eq!(clang_name("_ZN3MD4D4Ev", true), "_ZN3MD4D2Ev");
        assert_eq!(clang_name("_ZN3RC44initEv", true), "_ZN3RC44initEv");
        assert_eq!(clang_name("RC4", true), "RC4");
    }
}
