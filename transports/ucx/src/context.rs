//! The UCP context, and UCX's status codes as errors.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tfwire_api::fork::PerProcess;
use tfwire_api::{Context as _, Error, ErrorKind, Result};
use tfwire_ucx_sys::*;

use crate::config::Override;

static CONTEXTS: AtomicUsize = AtomicUsize::new(0);

/// The devices and memory domains that the links of one endpoint share.
pub(crate) struct Context(ucp_context_h);

// SAFETY: it is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(overrides: &[Override]) -> Result<Self> {
        // UCX keeps one event thread for all contexts. A child has its descriptors and locks, but not the
        // thread.
        static IS_INHERITED: PerProcess<bool> = PerProcess::new();
        if *IS_INHERITED.get_or_init(|| CONTEXTS.load(Relaxed) > 0) {
            return Err(
                ErrorKind::Unusable.because("UCX does not work in a forked child of a process that uses it")
            );
        }
        let mut config = ptr::null_mut();
        // SAFETY: both the prefix and the file name are optional.
        let read = unsafe { ucp_config_read(ptr::null(), ptr::null(), &mut config) };
        check(read, ErrorKind::Unusable, "reading the UCX_* variables")?;
        let config = Config(config);
        for Override { prefix, key, value } in overrides {
            config.set(key, value).or_else(|_| config.set(&format!("{prefix}{key}"), value))?;
        }

        let params = ucp_params_t {
            field_mask: (UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED).into(),
            features: (UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP).into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut context = ptr::null_mut();
        // SAFETY: the parameters match their mask.
        let started =
            unsafe { ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config.0, &mut context) };
        check(
            started,
            ErrorKind::Unusable,
            "starting UCX (compare UCX_TLS and UCX_NET_DEVICES with `ucx_info -d`)",
        )?;
        CONTEXTS.fetch_add(1, Relaxed);
        Ok(Self(context))
    }

    /// Whether this UCX was built for CUDA, and has found its driver.
    pub(crate) fn knows_cuda(&self) -> bool {
        let mut attributes =
            ucp_context_attr_t { field_mask: UCP_ATTR_FIELD_MEMORY_TYPES.into(), ..Default::default() };
        // SAFETY: the context is live. A failure leaves the set empty.
        unsafe { ucp_context_query(self.0, &mut attributes) };
        attributes.memory_types & 1 << UCS_MEMORY_TYPE_CUDA != 0
    }

    pub(crate) fn handle(&self) -> ucp_context_h {
        self.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every worker holds the context, so none is left.
        unsafe { ucp_cleanup(self.0) };
        CONTEXTS.fetch_sub(1, Relaxed);
    }
}

struct Config(*mut ucp_config_t);

impl Config {
    fn set(&self, key: &str, value: &str) -> Result<()> {
        let doing = format!("setting UCX_{key}={value}");
        let [key, value] = [key, value].map(|text| CString::new(text).context(ErrorKind::Unusable, &doing));
        // SAFETY: the configuration is live, and UCX copies both strings.
        check(
            unsafe { ucp_config_modify(self.0, key?.as_ptr(), value?.as_ptr()) },
            ErrorKind::Unusable,
            &doing,
        )
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: `ucp_config_read` made it.
        unsafe { ucp_config_release(self.0) }
    }
}

pub(crate) fn check(status: ucs_status_t, kind: ErrorKind, doing: &str) -> Result<()> {
    if status == UCS_OK { Ok(()) } else { Err(error(status, kind, doing)) }
}

pub(crate) fn error(status: ucs_status_t, kind: ErrorKind, doing: &str) -> Error {
    // SAFETY: UCX has a terminated, static text for every number.
    let cause = unsafe { CStr::from_ptr(ucs_status_string(status)) };
    kind.because(format!("{doing}: {}", cause.to_string_lossy()))
}
