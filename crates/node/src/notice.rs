//! A few bytes that one rank posts, and that any other can read without its help.

use crate::sync::atomic::{AtomicU8, AtomicU32, Ordering, fence};

/// The most bytes in a notice.
const MAX_BYTES: usize = 2040;

/// It lives in shared memory, and starts as zeros. The owner writes the sheet that is not on show, so it may die or be
/// stopped at any moment.
#[repr(C)]
pub(crate) struct NoticeBoard {
    posts: AtomicU32,
    sheets: [Sheet; 2],
}

#[repr(C)]
struct Sheet {
    len: AtomicU32,
    bytes: [AtomicU8; MAX_BYTES],
}

impl NoticeBoard {
    /// One thread at a time may call it.
    pub fn post(&self, notice: &[u8]) {
        assert!(notice.len() <= MAX_BYTES, "a notice has {} bytes", notice.len());
        let posts = self.posts.load(Ordering::Relaxed).wrapping_add(1);
        let sheet = &self.sheets[posts as usize % 2];
        // Pairs with the fence in `read`: whoever sees a byte of this post sees that the one before was made.
        fence(Ordering::Release);
        sheet.len.store(notice.len() as u32, Ordering::Relaxed);
        sheet.bytes.iter().zip(notice).for_each(|(slot, &byte)| slot.store(byte, Ordering::Relaxed));
        // Release: pairs with the acquire in `read`.
        self.posts.store(posts, Ordering::Release);
    }

    /// The latest notice, which is empty before the first.
    pub fn read(&self) -> Vec<u8> {
        loop {
            let posts = self.posts.load(Ordering::Acquire);
            let sheet = &self.sheets[posts as usize % 2];
            let bytes = sheet.bytes.iter().take(sheet.len.load(Ordering::Relaxed) as usize);
            let notice = bytes.map(|byte| byte.load(Ordering::Relaxed)).collect();
            // Pairs with the fence in `post`.
            fence(Ordering::Acquire);
            if self.posts.load(Ordering::Relaxed) == posts {
                return notice;
            }
        }
    }
}
