//! Stores the operands of USDT probes in a BPF map. A link's cookie has room only for their index.

use std::sync::Mutex;

use anyhow::{Result, ensure};
use aya::maps::{Array, Map, MapData};
use profiler_common::probe::{MAX_OPERAND_SETS, Operands};

type Bytes = [u8; size_of::<Operands>()];

/// The BPF map, and a copy of its entries.
pub struct OperandTable(Mutex<(Array<MapData, Bytes>, Vec<Operands>)>);

impl OperandTable {
    pub fn new(map: Map) -> Result<Self> {
        Ok(Self(Mutex::new((map.try_into()?, Vec::new()))))
    }

    pub fn number(&self, operands: Operands) -> Result<u16> {
        let (map, known) = &mut *self.0.lock().unwrap();
        if let Some(number) = known.iter().position(|it| *it == operands) {
            return Ok(number as u16);
        }
        let number = known.len() as u32;
        ensure!(
            number < MAX_OPERAND_SETS,
            "USDT probes have used all {MAX_OPERAND_SETS} argument layouts"
        );
        map.set(number, bytemuck::cast::<_, Bytes>(operands), 0)?;
        known.push(operands);
        Ok(number as u16)
    }
}
