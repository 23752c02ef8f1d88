//! Function specs: what an allocator function does, and the meanings of its arguments.

use std::str::FromStr;

use profiler_common::probe::{NO_ARGUMENT as NO, Signature, role};

/// A function and the positions of its arguments. It is written as `NAME:size=1,count=0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionSpec {
    pub function: String,
    pub signature: Signature,
}

/// A group of functions that together form one allocator. A file that has just one of the C
/// functions probably uses the name for something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Family {
    /// The C functions under one prefix.
    C(&'static str),
    /// C++'s operators, and other hooks that a compiler calls. Many only pass the call on.
    Operators,
    /// `mmap`, `dlopen` and the other functions that are probed in any C library.
    System,
    /// `strdup` and its like, which sanitizers and mimalloc implement without calling `malloc`.
    StringCopies,
    UserDefined,
}

impl Family {
    /// When a function has several names, the one whose family ranks highest is used.
    pub fn rank(self) -> u8 {
        match self {
            Self::Operators | Self::System | Self::StringCopies => 0,
            Self::C("") => 2,
            Self::C(_) => 1,
            Self::UserDefined => 3,
        }
    }
}

/// What must be true of a file before a function's name is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Proof {
    /// Nothing, since the name is reserved.
    Name,
    /// The function lies among the allocator's others, or its library exports it.
    Position,
    /// The file has other symbols of that allocator.
    Jemalloc,
    Tcmalloc,
    Mimalloc,
    /// The file is Redis, with a jemalloc of its own.
    Redis,
}

/// All that a function's name tells.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spec {
    pub family: Family,
    pub signature: Signature,
    pub proof: Proof,
    /// Whether it may call the C++ new handler, or throw in some other way.
    pub may_throw: bool,
    pub copies_string: bool,
}

impl Spec {
    pub fn new(family: Family, signature: Signature) -> Self {
        let may_throw = family == Family::UserDefined;
        Self { family, signature, proof: Proof::Name, may_throw, copies_string: false }
    }
}

pub(super) const fn signature(role: u8, size: u8, count: u8, pointer: u8) -> Signature {
    Signature { role, size, count, pointer }
}

impl FromStr for FunctionSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "write it as NAME:size=0, NAME:pointer=0 or NAME:pointer=0,size=1";
        let (function, arguments) = text.rsplit_once(':').ok_or(FORMS)?;
        let function = function.trim();
        if function.is_empty() || function.contains(':') {
            return Err("it needs the function's symbol, as `nm` shows it".into());
        }
        let mut found = signature(role::ALLOCATE, NO, NO, NO);
        for argument in arguments.split(',') {
            let (key, position) = argument.split_once('=').ok_or(FORMS)?;
            let (field, role) = match key.trim() {
                "size" => (&mut found.size, found.role),
                "count" => (&mut found.count, found.role),
                "pointer" => (&mut found.pointer, role::RESIZE),
                "into" => (&mut found.pointer, role::ALLOCATE_INTO),
                "in_place" => (&mut found.pointer, role::RESIZE_IN_PLACE),
                other => {
                    return Err(format!("{other:?} is not size, count, pointer, into or in_place"));
                }
            };
            if *field != NO {
                return Err(format!("{:?} repeats an earlier argument", key.trim()));
            }
            let position = position.trim().parse().ok().filter(|&position| position <= 5);
            *field = position.ok_or("an argument's position must be from 0 to 5")?;
            found.role = role;
        }
        match found {
            Signature { role: role::RESIZE, size: NO, count: NO, .. } => found.role = role::FREE,
            Signature { size: NO, .. } => {
                return Err("a function that allocates needs its size".into());
            }
            _ => {}
        }
        Ok(Self { function: function.to_owned(), signature: found })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_role_follows_from_the_arguments() {
        let read = |text: &str| text.parse::<FunctionSpec>().map(|spec| spec.signature);
        assert_eq!(read("get: size = 1"), Ok(signature(role::ALLOCATE, 1, NO, NO)));
        assert_eq!(read("put:pointer=1"), Ok(signature(role::FREE, NO, NO, 1)));
        assert_eq!(read("grow:size=2,pointer=1"), Ok(signature(role::RESIZE, 2, NO, 1)));
        for bad in [
            "get",
            ":size=0",
            "get:size=6",
            "get:count=0",
            "get:sise=0",
            "a::b:size=0",
            "f:size=0,size=1",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
