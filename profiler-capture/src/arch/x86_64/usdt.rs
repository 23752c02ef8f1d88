//! Parses the operands of USDT probes, which the compiler writes in the assembler's syntax.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Zeroable;
use profiler_common::probe::{NO_ARGUMENT, Operand};

/// The words of the kernel's `struct pt_regs` in order, each with the names of its register. A
/// word that no operand can name is a dash.
const REGISTERS: &str = "
    r15  r14  r13  r12  rbp,ebp,bp,bpl  rbx,ebx,bx,bl  r11  r10  r9  r8  rax,eax,ax,al  rcx,ecx,cx,cl
    rdx,edx,dx,dl  rsi,esi,si,sil  rdi,edi,di,dil  -  rip  -  -  rsp,esp,sp,spl";
const IP: u8 = 16;

/// Parses `SIZE@OPERAND` in AT&T syntax. `distance_to` gives a symbol's address relative to the
/// probe.
pub fn operand(text: &str, distance_to: impl Fn(&str) -> Option<u64>) -> Result<Operand> {
    let (size, text) = text.split_once('@').unwrap_or(("8", text));
    let bytes = size.parse::<i32>()?.unsigned_abs();
    ensure!([1, 2, 4, 8].contains(&bytes), "its size is not 1, 2, 4 or 8");
    let plain = Operand { base: NO_ARGUMENT, index: NO_ARGUMENT, bytes, ..Operand::zeroed() };
    if let Some(constant) = text.strip_prefix('$') {
        return Ok(Operand { displacement: number(constant).context("it is no number")?, ..plain });
    }
    if text.starts_with('%') {
        return Ok(Operand { base: register(text)?, ..plain });
    }

    let (terms, registers) = text.trim_end_matches(')').split_once('(').unwrap_or((text, ""));
    let mut registers = registers.split(',');
    let [base, index, scale] = [(); 3].map(|()| registers.next().unwrap_or_default());
    let (base, index) = (register(base)?, register(index)?);
    let scale = if scale.is_empty() { 1 } else { scale.parse()? };
    let mut operand = Operand { base, index, scale, is_memory: 1, ..plain };
    let (numbers, symbols): (Vec<_>, Vec<_>) =
        terms.split('+').filter(|it| !it.is_empty()).partition(|it| number(it).is_some());
    operand.displacement = numbers.into_iter().filter_map(number).fold(0, i64::wrapping_add);
    match (&symbols[..], base) {
        ([], base) if base != IP => {}
        ([symbol], IP | NO_ARGUMENT) => {
            let distance = distance_to(symbol).context("the file's symbols lack it")?;
            (operand.base, operand.displacement) =
                (IP, operand.displacement.wrapping_add_unsigned(distance));
        }
        _ => bail!("its form is not known"),
    }
    Ok(operand)
}

fn number(text: &str) -> Option<i64> {
    let (digits, radix) =
        if text.contains("0x") { (text.replacen("0x", "", 1), 16) } else { (text.into(), 10) };
    Some(i128::from_str_radix(&digits, radix).ok()? as i64)
}

fn register(text: &str) -> Result<u8> {
    let Some(name) = text.strip_prefix('%').filter(|name| !name.is_empty()) else {
        ensure!(text.is_empty(), "{text:?} is no register");
        return Ok(NO_ARGUMENT);
    };
    let is_numbered = name.contains(|c: char| c.is_ascii_digit());
    let name = if is_numbered { name.trim_end_matches(['d', 'w', 'b']) } else { name };
    let has_name = |names: &str| names != "-" && names.split(',').any(|known| known == name);
    let word = REGISTERS.split_whitespace().position(has_name);
    Ok(word.with_context(|| format!("the register {text:?} is not known"))? as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO: u8 = NO_ARGUMENT;

    fn read(text: &str) -> Option<(u32, u8, i64, u8, u8, u8)> {
        let it = operand(text, |symbol| (symbol == "weight").then_some(1000)).ok()?;
        Some((it.bytes, it.is_memory, it.displacement, it.base, it.index, it.scale))
    }

    #[test]
    fn the_forms_that_compilers_write_are_read() {
        assert_eq!(read("8@%rdi"), Some((8, 0, 0, 14, NO, 0)));
        assert_eq!(read("-4@%r12d"), Some((4, 0, 0, 3, NO, 0)));
        assert_eq!(read("8@8(%rsp)"), Some((8, 1, 8, 19, NO, 1)));
        assert_eq!(read("8@$0x80000"), Some((8, 0, 524_288, NO, NO, 0)));
        assert_eq!(read("8@-24(%rbp)"), Some((8, 1, -24, 4, NO, 1)));
        assert_eq!(read("2@(%rax,%rdx,8)"), Some((2, 1, 0, 10, 12, 8)));
        assert_eq!(read("8@8+weight(%rip)"), Some((8, 1, 1008, IP, NO, 1)));
        assert_eq!(read("8@weight(,%rax,8)"), Some((8, 1, 1000, IP, 10, 8)));
    }

    #[test]
    fn what_would_be_misread_is_refused() {
        for text in ["1@%ah", "8@%xmm0", "3@%rax", "8@%fs:8", "8@other(%rip)", "8@8(%rip)", "8@$x"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
