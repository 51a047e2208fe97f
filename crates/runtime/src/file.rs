//! Files whose bytes cost memory only while they are in use.
//!
//! What is mapped is never the user's file, which anybody may cut or write over, but a private copy that has no name.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use memmap2::{Mmap, MmapMut, MmapRaw};

use crate::memory::OutOfMemory;
use crate::sync::{self, Interrupt};
use crate::{pages, pool};

/// A copy gives back the file's pages after each piece of this size, which is also that of a huge page.
const PIECE_BYTES: usize = 2 << 20;
/// While the private copy is made, Ctrl-C is looked for after so many bytes.
const BYTES_BETWEEN_POLLS: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    #[error("{0}")]
    Interrupted(Interrupt),
}

/// The bytes that a file had when this was made. Nothing that happens to the file later has a bearing on them.
pub struct MappedFile(Snapshot);

enum Snapshot {
    OnDisk(Mmap),
    /// The last resort, where no folder can take the copy.
    InMemory(MmapMut),
}

impl MappedFile {
    /// Copies the file to a temporary folder on a disk. A file system that can share blocks does not copy the bytes.
    pub fn new(mut file: impl Read + Seek) -> Result<Arc<Self>, ReadError> {
        let folders = [Some(std::env::temp_dir()), cfg!(unix).then(|| PathBuf::from("/var/tmp"))];
        for folder in folders.into_iter().flatten() {
            match copy_to_disk(&mut file, &folder) {
                // The folder is missing, full, read-only or in memory. An error of reading comes again below.
                Err(ReadError::Io(_)) => {}
                outcome => return outcome.map(|mapping| Arc::new(Self(Snapshot::OnDisk(mapping)))),
            }
        }
        let mut pages = pages::map(usize::try_from(file.seek(SeekFrom::End(0))?).unwrap_or(usize::MAX))?;
        copy_all(&mut file, &mut &mut pages[..])?;
        Ok(Arc::new(Self(Snapshot::InMemory(pages))))
    }

    /// Takes these bytes out of resident memory. They can still be read.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Snapshot::OnDisk(mapping) = &self.0
            && !self[range.clone()].is_empty()
        {
            // SAFETY: the pages of a read-only mapping come back from the file, unchanged. A refusal changes nothing.
            _ = unsafe { mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
        #[cfg(not(unix))]
        let _ = range;
    }

    fn move_out(&self, start: usize, to: &mut [u8]) {
        pool::for_each_chunk(to, PIECE_BYTES, |at, piece| {
            let range = start + at..start + at + piece.len();
            piece.copy_from_slice(&self[range.clone()]);
            self.release(range);
        });
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Snapshot::OnDisk(mapping) => mapping,
            Snapshot::InMemory(pages) => pages,
        }
    }
}

fn copy_to_disk(file: &mut (impl Read + Seek), folder: &Path) -> Result<Mmap, ReadError> {
    let mut copy = tempfile::tempfile_in(folder)?;
    if is_in_memory(&copy) {
        return Err(io::Error::from(io::ErrorKind::Unsupported).into());
    }
    copy_all(file, &mut copy)?;
    // SAFETY: no other program can open the copy, and its only descriptor is closed here.
    Ok(unsafe { Mmap::map(&copy) }?)
}

fn copy_all(file: &mut (impl Read + Seek), to: &mut impl io::Write) -> Result<(), ReadError> {
    file.rewind()?;
    while io::copy(&mut file.by_ref().take(BYTES_BETWEEN_POLLS), to)? > 0 {
        sync::poll().map_err(ReadError::Interrupted)?;
    }
    Ok(())
}

/// Whether the file is on a tmpfs, whose pages the system could not drop when memory is short.
#[cfg(target_os = "linux")]
fn is_in_memory(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    let mut about = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the descriptor is open, and a call that succeeds has filled `about`.
    unsafe {
        libc::fstatfs(file.as_raw_fd(), about.as_mut_ptr()) == 0
            && i128::from(about.assume_init().f_type) == i128::from(libc::TMPFS_MAGIC)
    }
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &File) -> bool {
    false
}

/// A part of a file, at an aligned address. If the file does not have it at one, it is copied when first needed.
pub struct Extent {
    file: Arc<MappedFile>,
    range: Range<usize>,
    /// Reserved at once, so that making the copy cannot fail.
    copy: Option<(MmapRaw, Once)>,
}

impl Extent {
    /// # Panics
    /// If the range reaches beyond the file.
    pub fn new(file: Arc<MappedFile>, range: Range<usize>, alignment: usize) -> Result<Self, OutOfMemory> {
        let is_aligned = file[range.clone()].as_ptr().addr().is_multiple_of(alignment);
        let copy = if is_aligned { None } else { Some((pages::map(range.len())?.into(), Once::new())) };
        Ok(Self { file, range, copy })
    }

    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    pub fn as_ptr(&self) -> *const u8 {
        let Some((pages, filled)) = &self.copy else { return self.file[self.range.clone()].as_ptr() };
        // SAFETY: nobody is given the address until the pages are filled.
        let unfilled = || unsafe { std::slice::from_raw_parts_mut(pages.as_mut_ptr(), pages.len()) };
        filled.call_once(|| self.file.move_out(self.range.start, unfilled()));
        pages.as_ptr()
    }

    /// Copies the bytes from `start` on, and leaves no more of the file in memory than there was.
    pub fn copy_out(&self, start: usize, to: &mut [u8]) {
        assert!(start + to.len() <= self.bytes());
        self.file.move_out(self.range.start + start, to);
    }

    /// Lends a part, which must begin at a multiple of the alignment, and leaves no more in memory than there was.
    pub fn read_once<R>(&self, part: Range<usize>, read: impl FnOnce(&[u8]) -> R) -> Result<R, OutOfMemory> {
        assert!(part.start <= part.end && part.end <= self.bytes());
        let range = self.range.start + part.start..self.range.start + part.end;
        if self.copy.is_none() {
            let result = read(&self.file[range.clone()]);
            self.file.release(range);
            return Ok(result);
        }
        let mut pages = pages::map(range.len())?;
        self.file.move_out(range.start, &mut pages);
        Ok(read(&pages))
    }
}

/// Other parts may keep the file mapped for long, and this part's pages should not stay in memory with them.
impl Drop for Extent {
    fn drop(&mut self) {
        self.file.release(self.range.clone());
    }
}
