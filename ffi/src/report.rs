//! What tfwire says of itself. Reports are JSON, so that they can grow without a change of ABI.

use std::ffi::{CString, c_char};

use serde_json::{Map, Value, json};
use tfwire::{Runtime, Stats};

use crate::pointer::{output, text};
use crate::runtime::runtime;
use crate::{c_string, guard, tfwire_status};

/// The version of the library, such as `0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reports what each transport has carried in this process: `{name: {"bytes_sent": …, …}}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_stats(json: *mut *mut c_char) -> tfwire_status {
    let entry = |(name, stats): (String, Stats)| {
        let Stats { bytes_sent, bytes_received, bytes_read, tensors_sent, tensors_received } = stats;
        let counts = json!({
            "bytes_sent": bytes_sent,
            "bytes_received": bytes_received,
            "bytes_read": bytes_read,
            "tensors_sent": tensors_sent,
            "tensors_received": tensors_received,
        });
        (name, counts)
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, |runtime| runtime.stats().into_iter().map(entry).collect::<Map<_, _>>().into()) }
}

/// Reports the pool's memory in bytes: `{"cap": …, "idle": …, "staging": …, "tensors": …}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_pool(json: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| {
        let pool = runtime.pool().stats();
        json!({"cap": pool.cap, "idle": pool.idle, "staging": pool.staging, "tensors": pool.tensors})
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}

/// Tries every transport, and reports `{name: {"usable": …, "reason": …, "plugin": …}}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_transports(json: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| {
        let entries = runtime.transports().into_iter().map(|it| {
            let plugin = it.path.map(|path| path.display().to_string());
            (it.name, json!({"usable": it.problem.is_none(), "reason": it.problem, "plugin": plugin}))
        });
        entries.collect::<Map<_, _>>().into()
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}

/// Reports every setting: `{name: {"value": …, "default": …, "help": …}}`. An unset value is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_settings(json: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| {
        let entries = runtime.declared_settings().into_iter().map(|it| {
            let value = runtime.settings().variable(&it.name);
            (it.name.to_string(), json!({"value": value, "default": it.default, "help": it.help}))
        });
        entries.collect::<Map<_, _>>().into()
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}

unsafe fn report(json: *mut *mut c_char, describe: impl FnOnce(&Runtime) -> Value) -> tfwire_status {
    guard(|| {
        // SAFETY: by the caller.
        let out = unsafe { output(json, "json")? };
        out.write(c_string(&describe(runtime()?).to_string()).into_raw());
        Ok(())
    })
}

/// Frees a report, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_free(json: *mut c_char) {
    if !json.is_null() {
        // SAFETY: `report` made it, and the caller gives it up.
        drop(unsafe { CString::from_raw(json) });
    }
}

/// Counts a tensor that went round tfwire, under the name of the caller's own `path`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_count(path: *const c_char, was_sent: bool, bytes: u64) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a string, or null.
        let counters = runtime()?.counters(unsafe { text(path, "path")? });
        if was_sent {
            counters.sent(bytes)
        } else {
            counters.received(bytes)
        }
        Ok(())
    })
}
