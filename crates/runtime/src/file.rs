//! Files that are read through a mapping, so that their bytes cost memory only while they are in use.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::sync::{Arc, Once};

use memmap2::Mmap;

use crate::memory::OutOfMemory;
use crate::pages::Pages;
use crate::pool;

/// A copy gives back the file's pages after each piece of this size, which is also that of a huge page.
const PIECE_BYTES: usize = 2 << 20;

/// A file's bytes. Deleting the file or renaming another over it is harmless, but it must not be written to or cut.
pub struct MappedFile(Mmap);

impl MappedFile {
    pub fn new(file: &File) -> io::Result<Arc<Self>> {
        // SAFETY: we never write to the file. That others do not either is a documented condition of using it.
        Ok(Arc::new(Self(unsafe { Mmap::map(file) }?)))
    }

    /// Takes these bytes out of resident memory. They can still be read.
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if !self[range.clone()].is_empty() {
            // SAFETY: the pages of a read-only mapping come back from the file, unchanged. A refusal changes nothing.
            _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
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
        &self.0
    }
}

/// A part of a file, at an aligned address. If the file does not have it at one, it is copied when first needed.
pub struct Extent {
    file: Arc<MappedFile>,
    range: Range<usize>,
    /// Reserved at once, so that making the copy cannot fail.
    copy: Option<(Pages, Once)>,
}

impl Extent {
    /// # Panics
    /// If the range reaches beyond the file.
    pub fn new(file: Arc<MappedFile>, range: Range<usize>, alignment: usize) -> Result<Self, OutOfMemory> {
        let is_aligned = file[range.clone()].as_ptr().addr().is_multiple_of(alignment);
        let copy = if is_aligned { None } else { Some((Pages::new(range.len())?, Once::new())) };
        Ok(Self { file, range, copy })
    }

    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    pub fn as_ptr(&self) -> *const u8 {
        let Some((pages, filled)) = &self.copy else { return self.file[self.range.clone()].as_ptr() };
        // SAFETY: nobody is given the address until the pages are filled.
        filled.call_once(|| self.file.move_out(self.range.start, unsafe { &mut *pages.as_slice() }));
        pages.as_slice().cast()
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
        let pages = Pages::new(range.len())?;
        // SAFETY: the pages are new, and live to the end of this function.
        let bytes = unsafe { &mut *pages.as_slice() };
        self.file.move_out(range.start, bytes);
        Ok(read(bytes))
    }
}
