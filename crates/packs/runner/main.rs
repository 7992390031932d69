//! Calls NVRTC or hipRTC, in a process that nobody misses if they crash. It has no standard library, to stay small.
//!
//!     runner nvrtc|hiprtc LIBRARY                       answers "MAJOR.MINOR PATH"
//!     runner nvrtc|hiprtc LIBRARY COMPANION OPTION...   answers the code
//!     runner exec PROGRAM ARGUMENT...                   becomes that program
//!
//! COMPANION is a library to load first, if it is there. Standard input holds the name and the text of the program and
//! then of each header, all as C strings. An answer goes to standard output, followed by its length in 8 bytes.

#![no_std]
#![no_main]

use core::ffi::{CStr, c_char, c_int, c_long, c_ulong, c_void};
use core::mem::transmute_copy;
use core::ptr::{null, null_mut};

type Text = *const c_char;
type Handle = *mut c_void;

#[link(name = "dl")]
#[link(name = "c")]
unsafe extern "C" {
    static stdin: Handle;
    fn dlopen(path: Text, flags: c_int) -> Handle;
    fn dlerror() -> Text;
    fn dlsym(library: Handle, name: Text) -> Handle;
    fn dladdr(address: Handle, found: *mut [Text; 4]) -> c_int;
    fn getdelim(text: *mut Text, capacity: *mut usize, end: c_int, file: Handle) -> isize;
    fn asprintf(text: *mut Text, format: Text, ...) -> c_int;
    fn dprintf(file: c_int, format: Text, ...) -> c_int;
    fn write(file: c_int, bytes: *const c_char, count: usize) -> isize;
    fn calloc(count: usize, size: usize) -> *mut c_char;
    fn dup(file: c_int) -> c_int;
    fn dup2(file: c_int, new: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn execvp(program: Text, arguments: *const Text) -> c_int;
    fn _exit(status: c_int) -> !;
}

const RTLD_LAZY: c_int = 1;
const PR_SET_PDEATHSIG: c_int = 1;
const SIGKILL: c_ulong = 9;
const SYS_CLOSE_RANGE: c_long = 436;
const MAX_FILES: usize = 1024;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    fail(c"the runner was called wrongly".as_ptr())
}

fn fail(cause: Text) -> ! {
    // SAFETY: every caller passes a C string.
    unsafe {
        dprintf(2, c"%s\n".as_ptr(), cause);
        _exit(1)
    }
}

struct Compiler {
    library: Handle,
    prefix: Text,
}

impl Compiler {
    /// # Safety
    /// `F` is the type of the function whose name is the prefix and then `name`.
    unsafe fn function<F>(&self, name: &CStr) -> F {
        let mut symbol = null();
        // SAFETY: the format fits its arguments, and the library is open.
        unsafe {
            assert!(asprintf(&mut symbol, c"%s%s".as_ptr(), self.prefix, name.as_ptr()) > 0);
            let function = dlsym(self.library, symbol);
            if function.is_null() { fail(dlerror()) } else { transmute_copy(&function) }
        }
    }

    fn describe(&self) -> (Text, usize) {
        let (mut major, mut minor, mut found, mut text) = (0, 0, [c"".as_ptr(); 4], null());
        // SAFETY: both vendors declare it so. A `Dl_info` is four pointers, the first of which is the file's name.
        unsafe {
            let version: extern "C" fn(&mut c_int, &mut c_int) -> c_int = self.function(c"Version");
            version(&mut major, &mut minor);
            dladdr(version as Handle, &mut found);
            let length = asprintf(&mut text, c"%d.%d %s".as_ptr(), major, minor, found[0]);
            assert!(length > 0);
            (text, length as usize)
        }
    }

    fn compile(&self, options: &[Text]) -> (Text, usize) {
        let (mut names, mut texts, mut files, mut program) = ([null(); MAX_FILES], [null(); MAX_FILES], 0, null_mut());
        // SAFETY: both vendors declare these functions so, and the strings and arrays live until the process ends.
        unsafe {
            while getdelim(&mut names[files], &mut 0, 0, stdin) > 0 && getdelim(&mut texts[files], &mut 0, 0, stdin) > 0
            {
                files += 1;
            }
            let create: extern "C" fn(&mut Handle, Text, Text, c_int, *const Text, *const Text) -> c_int =
                self.function(c"CreateProgram");
            let compile: extern "C" fn(Handle, c_int, *const Text) -> c_int = self.function(c"CompileProgram");
            if create(&mut program, texts[0], names[0], files as c_int - 1, texts[1..].as_ptr(), names[1..].as_ptr())
                != 0
            {
                fail(c"it refuses the source".as_ptr());
            }
            if compile(program, options.len() as c_int, options.as_ptr()) != 0 {
                fail(self.fetch(program, c"GetProgramLogSize", c"GetProgramLog").0);
            }
            match CStr::from_ptr(self.prefix) == c"nvrtc" {
                true => self.fetch(program, c"GetCUBINSize", c"GetCUBIN"),
                false => self.fetch(program, c"GetCodeSize", c"GetCode"),
            }
        }
    }

    /// # Safety
    /// `program` has been compiled, and the names are of a pair of functions that measure and copy a part of it.
    unsafe fn fetch(&self, program: Handle, measure: &CStr, copy: &CStr) -> (Text, usize) {
        let mut size = 0;
        // SAFETY: the caller's promise, and the buffer has the size that the compiler asked for.
        unsafe {
            let measured = self.function::<extern "C" fn(Handle, &mut usize) -> c_int>(measure)(program, &mut size);
            let bytes = calloc(size + 1, 1);
            let copy: extern "C" fn(Handle, *mut c_char) -> c_int = self.function(copy);
            if measured != 0 || size == 0 || bytes.is_null() || copy(program, bytes) != 0 {
                fail(c"it gives neither code nor a reason".as_ptr());
            }
            (bytes, size)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, arguments: *const Text) -> c_int {
    // SAFETY: the C library passes that many C strings, and each write is of a buffer and its length.
    unsafe {
        let [_, prefix, library, rest @ ..] = core::slice::from_raw_parts(arguments, count as usize) else { panic!() };
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        // Or the application's ports and pipes would stay open for as long as the compiler runs.
        syscall(SYS_CLOSE_RANGE, 3 as c_ulong, u32::MAX as c_ulong, 0 as c_ulong);
        if CStr::from_ptr(*prefix) == c"exec" {
            execvp(*library, arguments.add(2));
            dprintf(2, c"%m\n".as_ptr());
            _exit(1);
        }
        // Whatever the compiler prints must not pass for the answer.
        let output = dup(1);
        dup2(2, 1);
        if let Some(&companion) = rest.first() {
            dlopen(companion, RTLD_LAZY);
        }
        let compiler = Compiler { library: dlopen(*library, RTLD_LAZY), prefix: *prefix };
        if compiler.library.is_null() {
            fail(dlerror());
        }
        let (answer, length) = match rest {
            [] => compiler.describe(),
            [_, options @ ..] => compiler.compile(options),
        };
        write(output, answer, length);
        write(output, (length as u64).to_le_bytes().as_ptr().cast(), 8);
        // The compiler's destructors have nothing to add.
        _exit(0)
    }
}
