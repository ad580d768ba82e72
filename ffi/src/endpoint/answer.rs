//! The result of a request that the caller makes for tfwire, by a path of its own.

use tfwire::Result;

use crate::types::{TFWIRE_OK, error, free, guard, into_handle, take, tfwire_bytes, tfwire_status};

/// Takes another task's answer to a question.
pub struct tfwire_answer(Option<OnAnswer>);

type OnAnswer = Box<dyn FnOnce(Result<String>) + Send>;

impl tfwire_answer {
    /// `on_answer` is called exactly once, and with an empty text if the handle is freed.
    pub(crate) fn new_handle(on_answer: impl FnOnce(Result<String>) + Send + 'static) -> *mut Self {
        into_handle(Self(Some(Box::new(on_answer))))
    }

    fn give(&mut self, answer: Result<String>) {
        if let Some(on_answer) = self.0.take() {
            on_answer(answer);
        }
    }
}

impl Drop for tfwire_answer {
    fn drop(&mut self) {
        self.give(Ok(String::new()));
    }
}

/// Passes on what was fetched, and frees the answer. Unless `status` is `TFWIRE_OK`, `text` says why nothing
/// was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_answer_give(
    answer: *mut tfwire_answer,
    status: tfwire_status,
    text: tfwire_bytes,
    details: tfwire_bytes,
) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller gives the handle up, and lends the bytes.
        let (mut answer, read) = unsafe { (take(answer, "answer")?, error(status, text, details)) };
        answer.give(read.clone().and_then(|it| if status == TFWIRE_OK { Ok(it.message) } else { Err(it) }));
        read.map(drop)
    })
}

/// Frees an answer, which may be null. That says that tfwire does not reach its task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_answer_free(answer: *mut tfwire_answer) {
    // SAFETY: the caller gives the handle up.
    unsafe { free(answer) }
}
