//! The functions that the user has added to the allocator wrappers, or exempted from them.

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct WrapperNames {
    /// Never show this function as a site, but its caller; a final * matches any rest of a name
    #[arg(long = "wrapper", value_name = "NAME", value_parser = Self::parse)]
    pub added: Vec<String>,
    /// Show this function as the site, even though it wraps the allocator
    #[arg(long = "not-wrapper", value_name = "NAME", value_parser = Self::parse)]
    pub exempt: Vec<String>,
    /// Those that only the stacks show, in a profile whose code was not analyzed. Never stored.
    #[arg(skip)]
    pub inferred: Vec<String>,
}

impl WrapperNames {
    pub fn parse(text: &str) -> Result<String, &'static str> {
        let name = text.trim();
        match name.strip_suffix('*').unwrap_or(name) {
            "" => Err("it must be the name of a function, or the start of one before a *"),
            // Only a list of C++ parameters or template arguments has commas, or a * inside.
            start if start.contains([',', '*']) && !start.contains(['(', '<']) => {
                Err("it must be one name, with a * only at its end")
            }
            _ => Ok(name.to_owned()),
        }
    }

    /// Adds `other`, which decides about the names that it has.
    pub fn extend(&mut self, other: &Self) {
        let is_undecided =
            |name: &String| !other.added.contains(name) && !other.exempt.contains(name);
        for (names, more) in [(&mut self.added, &other.added), (&mut self.exempt, &other.exempt)] {
            names.retain(is_undecided);
            names.extend_from_slice(more);
        }
    }
}
