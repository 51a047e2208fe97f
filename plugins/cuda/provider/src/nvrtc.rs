//! NVIDIA's compiler of CUDA C++, which needs no GPU.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use pelton_ir::{Result, ensure, error};

use crate::libraries::{open, open_toolkit};

type Program = *mut c_void;

crate::functions! {
    struct Api {
        fn nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
        fn nvrtcDestroyProgram(*mut Program) -> c_int;
        fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
        fn nvrtcGetPTXSize(Program, *mut usize) -> c_int;
        fn nvrtcGetPTX(Program, *mut u8) -> c_int;
    }
}

/// The compiler for one kind of GPU.
pub struct Nvrtc {
    api: Api,
    version: [c_int; 2],
    options: [String; 4],
    /// For a GPU that is newer than the compiler, it makes PTX, which the driver compiles further.
    makes_ptx: bool,
}

impl Nvrtc {
    /// For a driver of CUDA `major`, and a GPU with this compute capability.
    pub fn open(major: u32, capability: u32) -> Result<Self> {
        let api = Api::load(open_toolkit("NVRTC", "nvrtc", major)?, "NVRTC")?;
        let (mut version, mut count) = ([0; 2], 0);
        // SAFETY: each pointer leads to room for what is written there.
        let known = unsafe {
            check((api.nvrtcVersion)(&mut version[0], &mut version[1]))?;
            check((api.nvrtcGetNumSupportedArchs)(&mut count))?;
            let mut known = vec![0; count as usize];
            check((api.nvrtcGetSupportedArchs)(known.as_mut_ptr())).map(|()| known)?
        };
        // NVRTC opens this by its bare name, and in some wheels does not look beside itself.
        _ = open("its built-in functions", &[format!("libnvrtc-builtins.so.{}.{}", version[0], version[1])], "");
        let nearest = known.into_iter().map(|it| it as u32).filter(|&it| it <= capability).max().ok_or_else(|| {
            let (major, minor) = (capability / 10, capability % 10);
            error!(
                Runtime,
                "NVRTC {} cannot compile for compute capability {major}.{minor}; install 'pelton-cuda[cu12]' in its place",
                version[0]
            )
        })?;
        let makes_ptx = nearest < capability;
        let architecture = format!("--gpu-architecture={}_{nearest}", if makes_ptx { "compute" } else { "sm" });
        let options = [&*architecture, "--std=c++17", "--fmad=false", "-default-device"].map(String::from);
        Ok(Self { api, version, options, makes_ptx })
    }

    pub fn describe(&self) -> String {
        format!("NVRTC {}.{} {}", self.version[0], self.version[1], self.options.join(" "))
    }

    /// Gives an image that the driver can load.
    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("a kernel has no zero byte");
        let (api, source, options) = (&self.api, text(source), self.options.each_ref().map(|option| text(option)));
        let (mut program, options) = (null_mut(), options.each_ref().map(|option| option.as_ptr()));
        // SAFETY: the texts outlive the program, which is destroyed after its last use. Each output gets the room that it asks for.
        unsafe {
            check((api.nvrtcCreateProgram)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()))?;
            let output = |size: unsafe extern "C" fn(_, *mut usize) -> _,
                          get: unsafe extern "C" fn(_, *mut u8) -> _| {
                let mut len = 0;
                check(size(program, &mut len))?;
                let mut bytes = vec![0; len];
                check(get(program, bytes.as_mut_ptr())).map(|()| bytes)
            };
            let image = match (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) {
                0 if self.makes_ptx => output(api.nvrtcGetPTXSize, api.nvrtcGetPTX),
                0 => output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
                status => output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(error!(Runtime, "NVRTC failed with status {status}: {}", log.trim_end_matches('\0')))
                }),
            };
            (api.nvrtcDestroyProgram)(&mut program);
            image
        }
    }
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, Runtime, "NVRTC failed with status {status}");
    Ok(())
}
