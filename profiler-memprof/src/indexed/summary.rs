//! The counts at the head of MemProf version 4.

use std::io::{self, Write};

use super::Profile;
use crate::class::{Class, Thresholds};
use crate::error::Result;
use crate::wire::{Input, Output};

const FIELDS: u32 = 6;

/// How many contexts each class has, and the largest TotalSize in it. "Warm" is not cold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub contexts: u64,
    pub cold_contexts: u64,
    pub hot_contexts: u64,
    pub max_cold_size: u64,
    pub max_warm_size: u64,
    pub max_hot_size: u64,
}

impl Summary {
    pub(super) const ENCODED_BYTES: u64 = 4 + 8 * FIELDS as u64;

    pub fn of(profile: &Profile, thresholds: &Thresholds) -> Self {
        let mut summary = Self::default();
        for context in profile.contexts() {
            let class = thresholds.classify(context.mib);
            summary.contexts += 1;
            summary.cold_contexts += u64::from(class == Class::Cold);
            summary.hot_contexts += u64::from(class == Class::Hot);
            let max_size = match class {
                Class::Cold => &mut summary.max_cold_size,
                Class::NotCold => &mut summary.max_warm_size,
                Class::Hot => &mut summary.max_hot_size,
            };
            *max_size = context.mib.total_size.max(*max_size);
        }
        summary
    }

    pub(super) fn write(&self, out: &mut Output<impl Write>) -> io::Result<()> {
        out.u32(FIELDS)?;
        out.u64s([self.contexts, self.cold_contexts, self.hot_contexts])?;
        out.u64s([self.max_cold_size, self.max_warm_size, self.max_hot_size])
    }

    /// Skips the fields that a later LLVM may add.
    pub(super) fn read(input: &mut Input) -> Result<Self> {
        let fields = input.u32()?;
        let mut input = input.split_off("MemProf summary", 8 * u64::from(fields))?;
        Ok(Self {
            contexts: input.u64()?,
            cold_contexts: input.u64()?,
            hot_contexts: input.u64()?,
            max_cold_size: input.u64()?,
            max_warm_size: input.u64()?,
            max_hot_size: input.u64()?,
        })
    }
}
