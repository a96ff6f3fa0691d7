//! Compiling CUDA C. This needs no GPU and no context.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use self::sys::nvrtcProgram as RawProgram;
use super::library::{self, Status, functions};
use super::module::c_string;
use super::toolkit::{PerToolkit, Toolkit};
use super::{exit, homes};
use crate::backend::KernelImage;
use crate::error::{Result, ensure, err};

mod sys {
    pub use cudarc::nvrtc::sys::{nvrtcResult as Code, *};
}

functions! {
    /// The functions of `libnvrtc`.
    struct Functions;
    in sys {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        fn nvrtcGetNumSupportedArchs(count: *mut c_int);
        fn nvrtcGetSupportedArchs(architectures: *mut c_int);
        fn nvrtcCreateProgram(
            program: *mut RawProgram, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char);
        fn nvrtcDestroyProgram(program: *mut RawProgram);
        fn nvrtcCompileProgram(program: RawProgram, count: c_int, options: *const *const c_char);
        fn nvrtcGetProgramLogSize(program: RawProgram, bytes: *mut usize);
        fn nvrtcGetProgramLog(program: RawProgram, log: *mut c_char);
        fn nvrtcGetPTXSize(program: RawProgram, bytes: *mut usize);
        fn nvrtcGetPTX(program: RawProgram, ptx: *mut c_char);
        fn nvrtcGetCUBINSize(program: RawProgram, bytes: *mut usize);
        fn nvrtcGetCUBIN(program: RawProgram, cubin: *mut c_char);
    }
}

/// The compiler recurses deeply, and a Java thread's stack is small.
const STACK: usize = 64 << 20;

fn check(status: Status) -> Result<()> {
    status.ok().map_err(|Status { code, call }| err!(Driver, "{call} failed with code {code}"))
}

struct Compiler {
    functions: Functions,
    /// Of its CUDA release.
    major: u32,
}

fn get(toolkit: Toolkit) -> Result<&'static Compiler> {
    static COMPILERS: PerToolkit<Result<Compiler>> = PerToolkit::new();
    let load = || {
        let functions = Functions::resolve(toolkit.keep("nvrtc")?);
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this only writes the numbers.
        check(unsafe { functions.nvrtcVersion(&mut major, &mut minor) })?;
        load_builtins(&functions, format!("libnvrtc-builtins.so.{major}.{minor}"));
        Ok(Compiler { functions, major: major as u32 })
    };
    COMPILERS.get_or_init(toolkit, load).as_ref().map_err(Clone::clone)
}

/// NVRTC asks the loader for this file by its bare name, and some releases do not say that it lies beside them.
/// The loader finds one that is already loaded. If there is none, the compiler's log says so.
fn load_builtins(lib: &Functions, file: String) {
    // SAFETY: it is a library of NVIDIA's, which may be initialised on any thread.
    let beside = own_path(lib).and_then(|path| unsafe { Library::new(path.with_file_name(&file)) }.ok());
    std::mem::forget(beside.or_else(|| library::load(&[file]).ok()));
}

fn own_path(lib: &Functions) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data. After a success its name is a C string, which lives as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(lib.nvrtcVersion? as *const _, &mut info) != 0)
            .then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())).to_owned())
    }
}

struct Program(&'static Functions, RawProgram);

type Getter<T> = unsafe fn(&Functions, RawProgram, *mut T) -> Status;

impl Program {
    fn output(&self, size: Getter<usize>, content: Getter<c_char>) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the program is alive, and the buffer has the size that the library asked for.
        unsafe {
            check(size(self.0, self.1, &mut bytes))?;
            let mut output = vec![0u8; bytes];
            if bytes > 0 {
                check(content(self.0, self.1, output.as_mut_ptr().cast()))?;
            }
            Ok(output)
        }
    }

    fn text(&self, size: Getter<usize>, content: Getter<c_char>) -> Result<String> {
        Ok(CStr::from_bytes_until_nul(&self.output(size, content)?)
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        let _ = unsafe { self.0.nvrtcDestroyProgram(&mut self.1) };
    }
}

/// Machine code if the compiler knows the GPU, else PTX for the newest older one that it does.
fn target(lib: &Functions, (major, minor): (u32, u32)) -> Result<String> {
    let (wanted, mut count) = ((major * 10 + minor) as i32, 0);
    // SAFETY: this only writes the count.
    check(unsafe { lib.nvrtcGetNumSupportedArchs(&mut count) })?;
    let mut known = vec![0; count as usize];
    // SAFETY: the list has room for that many.
    check(unsafe { lib.nvrtcGetSupportedArchs(known.as_mut_ptr()) })?;
    match known.into_iter().filter(|&known| known <= wanted).max() {
        Some(best) if best == wanted => Ok(format!("sm_{best}")),
        Some(best) => Ok(format!("compute_{best}")),
        None => {
            Err(err!(Unsupported, "this NVRTC no longer compiles for compute capability {major}.{minor}"))
        }
    }
}

pub(super) fn compile(capability: (u32, u32), name: &str, source: &str) -> Result<KernelImage> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("ctxpool-nvrtc".into()).stack_size(STACK);
        let thread = thread.spawn_scoped(scope, || compile_here(capability, name, source));
        let thread =
            thread.map_err(|cause| err!(Driver, "cannot start a thread for the compiler: {cause}"))?;
        thread.join().unwrap_or_else(|panic| Err(crate::Error::from_panic(&*panic)))
    })
}

fn compile_here(capability: (u32, u32), name: &str, source: &str) -> Result<KernelImage> {
    let _in_flight = exit::enter()?;
    let Compiler { functions: lib, major } = get(Toolkit::for_capability(capability))?;

    let includes = homes::include_folders(&homes::configured(), *major);
    let includes = includes.iter().map(|folder| format!("--include-path={}", folder.display()));
    let options = [format!("--gpu-architecture={}", target(lib, capability)?)].into_iter().chain(includes);
    let options: Vec<CString> = options.map(|option| c_string(&option)).collect::<Result<_>>()?;
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let (source, file, mut program) = (c_string(source)?, c_string(&format!("{name}.cu"))?, null_mut());
    // SAFETY: both are C strings, and there are no headers.
    check(unsafe {
        lib.nvrtcCreateProgram(&mut program, source.as_ptr(), file.as_ptr(), 0, null(), null())
    })?;
    let program = Program(lib, program);
    // SAFETY: the options are that many C strings.
    let status = unsafe { lib.nvrtcCompileProgram(program.1, options.len() as i32, options.as_ptr()) };
    exit::watch();
    let log = program.text(Functions::nvrtcGetProgramLogSize, Functions::nvrtcGetProgramLog)?;
    ensure!(status.is_ok(), Compile, "kernel {name:?} does not compile:\n{}", log.trim_end());
    if !log.trim().is_empty() {
        // As an error's text, it is bounded and escaped.
        log::warn!("{}", crate::error::err!(Compile, "compiling kernel {name:?}:\n{}", log.trim_end()));
    }
    Ok(KernelImage {
        ptx: program.text(Functions::nvrtcGetPTXSize, Functions::nvrtcGetPTX)?,
        cubin: program.output(Functions::nvrtcGetCUBINSize, Functions::nvrtcGetCUBIN)?,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs a GPU"]
    fn gives_machine_code_for_a_known_gpu_and_ptx_for_a_newer_one() {
        let compile =
            |capability| super::compile(capability, "k", r#"extern "C" __global__ void k() {}"#).unwrap();
        let (known, newer) = (compile((8, 0)), compile((99, 0)));
        assert!(known.cubin.starts_with(b"\x7fELF") && known.ptx.contains(".entry k"));
        assert!(newer.cubin.is_empty() && newer.ptx.contains(".entry k"));
    }
}
