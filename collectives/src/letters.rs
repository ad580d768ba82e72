//! Ordered messages between a rank and its coordinator.
//!
//! The reader always has one fetch waiting, and the writer answers it with all that has queued up. So
//! a lone letter takes one hop, and many share one, with no timer.

use std::sync::Arc;

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tfwire::{Bytes, Code, Result};

use crate::wires::{Topic, Wires, holding};
use crate::{Rank, task};

/// Dropped once its letter has left, or never will.
pub(crate) type Receipt = Option<Arc<oneshot::Sender<()>>>;

pub(crate) struct Outbox<T>(mpsc::UnboundedSender<(T, Receipt)>);

impl<T: Serialize + Send + 'static> Outbox<T> {
    pub(crate) fn open(wires: Arc<Wires>, to: Rank) -> Self {
        let (sender, mut queue) = mpsc::unbounded();
        task::spawn(async move {
            // That a rank has gone is for its reader to report.
            while let Some(first) = queue.next().await
                && let Ok(request) = wires.request(to, Topic::Letters).await
            {
                let all = std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok()));
                let (letters, receipts): (Vec<T>, Vec<Receipt>) = all.unzip();
                let encoded = postcard::to_stdvec(&letters).expect("letters are plain data");
                request.reply(Bytes::new(), holding(encoded.into(), receipts));
            }
        });
        Self(sender)
    }

    pub(crate) fn send(&self, letter: T, receipt: Receipt) {
        let _ = self.0.unbounded_send((letter, receipt));
    }
}

/// Passes on a rank's letters, and at last why there are no more.
pub(crate) fn listen<T: DeserializeOwned>(
    wires: Arc<Wires>,
    from: Rank,
    mut deliver: impl FnMut(Result<Vec<T>>) + Send + 'static,
) {
    let garbled = |cause| Code::Internal.because(format!("a rank's message is garbled: {cause}"));
    task::spawn(async move {
        loop {
            let encoded = wires.take(from, Topic::Letters).await;
            let letters = encoded.and_then(|encoded| postcard::from_bytes(&encoded).map_err(garbled));
            let is_last = letters.is_err();
            deliver(letters);
            if is_last {
                break;
            }
        }
    });
}
