//! Takes a plugin's messages into our log.
//!
//! Its logger is a variadic C function, which stable Rust cannot define. So a few instructions gather the arguments in
//! a `va_list`, as a C compiler's prologue would.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};

use oxccl_core::log;

use crate::library::text;

const WARN: c_int = 2;
const INFO: c_int = 3;
/// NCCL's level between those two.
const ATTENTION: c_int = 6;

thread_local! {
    static WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

/// The first warning on this thread since the last call: later ones tend to say only that the first was passed up.
pub fn take_warning() -> Option<String> {
    WARNING.try_with(Cell::take).ok().flatten()
}

/// An [`abi::Logger`](crate::abi::Logger).
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub unsafe extern "C" fn logger(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char) {
    // The list is at 0, and the registers at 32: six for integers, of which five are taken, then eight for floats.
    std::arch::naked_asm!(
        "sub rsp, 216",
        "mov [rsp + 72], r9",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movaps [rsp + 80 + 16 * \\n], xmm\\n",
        ".endr",
        "mov dword ptr [rsp], 40",
        "mov dword ptr [rsp + 4], 48",
        "lea rax, [rsp + 224]",
        "mov [rsp + 8], rax",
        "lea rax, [rsp + 32]",
        "mov [rsp + 16], rax",
        "mov r9, rsp",
        "call {print}",
        "add rsp, 216",
        "ret",
        print = sym print,
    )
}

/// An [`abi::Logger`](crate::abi::Logger).
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub unsafe extern "C" fn logger(_: c_int, _: c_ulong, _: *const c_char, _: c_int, _: *const c_char) {
    // The list is at 16, the eight registers for floats end at 176, and the three left for integers at 208.
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-208]!",
        "mov x29, sp",
        "stp q0, q1, [sp, #48]",
        "stp q2, q3, [sp, #80]",
        "stp q4, q5, [sp, #112]",
        "stp q6, q7, [sp, #144]",
        "str x5, [sp, #184]",
        "stp x6, x7, [sp, #192]",
        "add x9, sp, #208",
        "stp x9, x9, [sp, #16]",
        "add x9, sp, #176",
        "str x9, [sp, #32]",
        "mov w9, #-24",
        "mov w10, #-128",
        "stp w9, w10, [sp, #40]",
        "add x5, sp, #16",
        "bl {print}",
        "ldp x29, x30, [sp], #208",
        "ret",
        print = sym print,
    )
}

/// An [`abi::Logger`](crate::abi::Logger) that prints the format as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub unsafe extern "C" fn logger(level: c_int, bits: c_ulong, file: *const c_char, line: c_int, format: *const c_char) {
    // SAFETY: the plugin passes C strings.
    unsafe { print(level, bits, file, line, format, std::ptr::null_mut()) }
}

unsafe extern "C" {
    /// On both architectures, a `va_list` is passed by its address.
    fn vsnprintf(buffer: *mut u8, len: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

unsafe extern "C" fn print(
    level: c_int,
    subsystems: c_ulong,
    file: *const c_char,
    line: c_int,
    format: *const c_char,
    arguments: *mut c_void,
) {
    let is_detail = matches!(level, INFO | ATTENTION) && log::any_enabled(subsystems);
    if format.is_null() || !(level == WARN || is_detail) {
        return;
    }
    let mut buffer = [0; 2048];
    // SAFETY: the plugin passes C strings, and the arguments that its format calls for. The last byte stays 0.
    let (file, message) = unsafe {
        if arguments.is_null() || vsnprintf(buffer.as_mut_ptr(), buffer.len() - 1, format, arguments) < 0 {
            (text(file), text(format))
        } else {
            (text(file), CStr::from_ptr(buffer.as_ptr().cast()).to_string_lossy().into_owned())
        }
    };
    let message = message.trim_end();
    if level == WARN {
        log::error(&format!("{file}:{line} {message}"));
        let _ = WARNING.try_with(|first| first.set(first.take().or_else(|| Some(message.to_owned()))));
    } else {
        log::detail(format_args!("{message}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::Logger;

    #[test]
    fn arguments_are_found_in_registers_and_on_the_stack() {
        type Variadic = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
        let format = c"%s %d %.1f %zu %c %s %d %.0f %.0f %.0f %.0f %.0f %.0f %.0f %.0f %#lx %.2f\n".as_ptr();
        // SAFETY: it is called as a plugin would, with the arguments that the format calls for.
        #[rustfmt::skip]
        unsafe {
            std::mem::transmute::<Logger, Variadic>(logger)(
                WARN, !0, c"file.c".as_ptr(), 7, format, c"one".as_ptr(), -2, 3.5, 1usize << 40, 120, c"six".as_ptr(),
                7, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 255u64, 0.25,
            )
        };
        assert_eq!(take_warning().unwrap(), "one -2 3.5 1099511627776 x six 7 1 2 3 4 5 6 7 8 0xff 0.25");
        assert_eq!(take_warning(), None);
    }
}
