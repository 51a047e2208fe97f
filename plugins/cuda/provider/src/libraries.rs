//! Finds NVIDIA's libraries at run time: in the folders of their wheels, and then wherever the system looks.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::Mutex;

use libloading::Library;
use pelton_ir::{Result, error};
use pelton_provider::lock;

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The package calls it for each folder of NVIDIA's wheels, before Pelton starts the plugin.
///
/// # Safety
/// The text ends with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pelton_cuda_search(folder: *const c_char) {
    // SAFETY: as the caller promises.
    lock(&FOLDERS).push(unsafe { CStr::from_ptr(folder) }.to_string_lossy().into_owned().into());
}

/// The first of the files that loads. It stays loaded.
pub fn open(title: &str, files: &[String], remedy: &str) -> Result<&'static Library> {
    let (folders, mut reason) = (lock(&FOLDERS).clone(), String::new());
    for file in files {
        for path in folders.iter().map(|folder| folder.join(file)).filter(|path| path.is_file()).chain([file.into()]) {
            // SAFETY: NVIDIA's libraries have no conditions on their loading.
            match unsafe { Library::new(&path) } {
                Ok(library) => return Ok(Box::leak(Box::new(library))),
                Err(error) if reason.is_empty() => reason = error.to_string(),
                Err(_) => {}
            }
        }
    }
    Err(error!(Runtime, "{title} cannot be loaded ({reason}); {remedy}"))
}

/// The same for a library of the toolkit, in the newest version that a driver for CUDA `major` can run.
pub fn open_toolkit(title: &str, name: &str, major: u32) -> Result<&'static Library> {
    let newest = major.min(13);
    let files: Vec<_> = (12..=newest).rev().map(|version| format!("lib{name}.so.{version}")).collect();
    open(title, &files, &format!("pip install 'pelton-cuda[cu{newest}]' adds it"))
}

/// Declares a struct of a library's functions, with a `load` that finds them all.
#[macro_export]
macro_rules! functions {
    ($visibility:vis struct $api:ident { $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)+ }) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        $visibility struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $api {
            fn load(library: &'static libloading::Library, title: &str) -> pelton_ir::Result<Self> {
                Ok(Self {$(
                    // SAFETY: the library's header gives the function this type, and the library stays loaded.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(|_| {
                        pelton_ir::error!(Runtime, "{title} is too old: it lacks {}; update it", stringify!($name))
                    })?,
                )+})
            }
        }
    };
}
