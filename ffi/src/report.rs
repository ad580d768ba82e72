//! What tfwire says of itself. Reports are JSON, so that they can grow without a change of ABI.

use std::ffi::{CString, c_char};
use std::time::Duration;

use serde_json::{Value, json};
use tfwire::{Counts, Latency, Runtime, Settings, Stats};
use tfwire_collectives::{GpuPath, World};

use crate::runtime::runtime;
use crate::types::{c_string, guard, output, tfwire_status};

/// The version of the library, such as `0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn tfwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reports what each transport has carried in this process:
/// `{name: {"bytes_sent": …, …, "peers": {peer: {…}}, "fetch_seconds": {"p50": …, …}, "call_seconds": {…}}}`.
///
/// Once a collective has ended there is also an entry `"collectives"`. It has carried nothing itself, and has
/// `"count"`, `"seconds"`, `"wait_seconds"` and `"waited_for": {rank: seconds}` as well, and for tensors on
/// GPUs `"gpu_path"`, which is `"nccl"` or `"staged"`, and `"gpu_path_detail"`. Likewise `"streams"`, once a
/// stream has been used, with the sums of what `tfwire_publisher_stats` reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_stats(json: *mut *mut c_char) -> tfwire_status {
    let counts = |counts: &Counts| Value::from_iter(counts.named());
    let latency = |Latency { count, p50, p90, p99, .. }| json!({"count": count, "p50": p50.as_secs_f64(), "p90": p90.as_secs_f64(), "p99": p99.as_secs_f64()});
    let entry = |(name, stats): (String, Stats)| {
        let mut entry = counts(&stats.total);
        entry["peers"] = stats.peers.iter().map(|(peer, it)| (peer, counts(it))).collect();
        entry["fetch_seconds"] = latency(stats.fetch_latency);
        entry["call_seconds"] = latency(stats.call_latency);
        (name, entry)
    };
    let describe = |runtime: &Runtime| {
        let mut entries: Value = runtime.stats().into_iter().map(entry).collect();
        let collectives = tfwire_collectives::stats();
        if collectives.count > 0 {
            let (name, mut entry) = entry(("collectives".into(), Stats::default()));
            entry["count"] = collectives.count.into();
            entry["seconds"] = collectives.time.as_secs_f64().into();
            entry["wait_seconds"] = collectives.waited_for.values().sum::<Duration>().as_secs_f64().into();
            entry["waited_for"] =
                collectives.waited_for.iter().map(|(rank, time)| (rank, time.as_secs_f64())).collect();
            entry["device_bytes_direct"] = collectives.gpu_bytes_direct.into();
            entry["device_bytes_staged"] = collectives.gpu_bytes_staged.into();
            if let Some((path, detail)) = collectives.gpu_path {
                entry["gpu_path"] = if path == GpuPath::Nccl { "nccl" } else { "staged" }.into();
                entry["gpu_path_detail"] = detail.into();
            }
            entries[name] = entry;
        }
        let streams = tfwire_streams::stats();
        if streams != tfwire_streams::Stats::default() {
            let (name, mut entry) = entry(("streams".into(), Stats::default()));
            for (key, value) in json!(streams).as_object().into_iter().flatten() {
                entry[key] = value.clone();
            }
            entries[name] = entry;
        }
        entries
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}

/// Reports the statistics and the pool's memory in Prometheus's text format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_prometheus(text: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| {
        [runtime.prometheus(), tfwire_collectives::stats().prometheus(), tfwire_streams::stats().prometheus()]
            .concat()
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(text, describe) }
}

/// Reports the launcher that `tfwire_world_join` would go by: `{"name": …, "size": …}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_launcher(json: *mut *mut c_char) -> tfwire_status {
    guard(|| {
        // SAFETY: the caller passes a place for the result, or null.
        let out = unsafe { output(json, "json")? };
        let (name, size) = World::launcher(&Settings::from_env()?)?;
        out.write(c_string(&json!({"name": name, "size": size}).to_string()).into_raw());
        Ok(())
    })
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

/// Tries every transport, and reports `{name: {"usable": …, "reason": …, "plugin": …, "device": …}}`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tfwire_report_transports(json: *mut *mut c_char) -> tfwire_status {
    let describe = |runtime: &Runtime| {
        let entries = runtime.transports().into_iter().map(|it| {
            let plugin = it.path.map(|path| path.display().to_string());
            let (usable, device) = (it.problem.is_none(), it.device.map(|kind| kind.to_string()));
            (it.name, json!({"usable": usable, "reason": it.problem, "plugin": plugin, "device": device}))
        });
        entries.collect::<Value>()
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
        entries.collect::<Value>()
    };
    // SAFETY: the caller passes a place for the result, or null.
    unsafe { report(json, describe) }
}

pub(crate) unsafe fn report<T: ToString>(
    json: *mut *mut c_char,
    describe: impl FnOnce(&Runtime) -> T,
) -> tfwire_status {
    guard(|| {
        // SAFETY: by the caller.
        let out = unsafe { output(json, "json")? };
        let runtime = runtime()?;
        // So that a report shows it even when nothing has bypassed tfwire.
        runtime.counters("grpc");
        out.write(c_string(&describe(runtime).to_string()).into_raw());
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
