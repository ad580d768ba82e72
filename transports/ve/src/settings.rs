//! The settings. All but `TFWIRE_VE_LIBRARY` are variables of AVEO or of NEC's TensorFlow.

use std::ffi::CString;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use tfwire_api::{Context, ErrorKind, Result, Setting};

const LIBRARY: Setting = Setting::new(
    "TFWIRE_VE_LIBRARY",
    "",
    "The file of libveo, if it is neither on the loader's path nor in /opt/nec/ve/veos/lib64.",
);
const NODE: Setting = Setting::new(
    "VE_NODE_NUMBER",
    "",
    "The Vector Engine to use, or -1 for none. The default is the scheduler's first, or else 0.",
);
const VEORUN: Setting =
    Setting::new("VEORUN_BIN", "", "The program that runs on the Vector Engine, if not AVEO's own.");
const DMA_BUFFER: Setting = Setting::new(
    "TF_DMA_BUF_SIZE",
    "268435456",
    "The bytes of huge pages that DMA to and from a Vector Engine goes through. 0 turns DMA off.",
);
const DMA_THRESHOLD: Setting = Setting::new(
    "TF_DMA_THRESHOLD",
    "262144",
    "Copies of at least this many bytes to and from a Vector Engine use DMA.",
);
/// The nodes that a job scheduler has given this job.
const SCHEDULED: &str = "_VENODELIST";

pub(crate) const DECLARED: [Setting; 5] = [LIBRARY, NODE, VEORUN, DMA_BUFFER, DMA_THRESHOLD];

/// How to start the [`Device`](crate::Device), checked.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) library: Option<String>,
    pub(crate) node: Node,
    pub(crate) veorun: Option<CString>,
    pub(crate) dma_buffer: usize,
    pub(crate) dma_threshold: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    /// The card's number on the machine.
    pub(crate) number: i32,
    /// The card's number for AVEO: under a scheduler, its index in the job's list.
    pub(crate) index: i32,
}

impl Settings {
    /// Reads the variables that `variable` knows. A bad value is an error that names it.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let veorun: Option<String> = parse(&VEORUN, &variable)?;
        if let Some(path) = veorun.as_ref().filter(|path| !Path::new(path).is_file()) {
            return Err(ErrorKind::Unusable.because(format!("{}={path}: no such file", VEORUN.name)));
        }
        Ok(Self {
            library: parse(&LIBRARY, &variable)?,
            node: Node::choose(parse(&NODE, &variable)?, variable(SCHEDULED))?,
            veorun: parse(&VEORUN, &variable)?,
            dma_buffer: parse(&DMA_BUFFER, &variable)?.unwrap_or_default(),
            dma_threshold: parse(&DMA_THRESHOLD, &variable)?.unwrap_or_default(),
        })
    }
}

impl Node {
    fn choose(wanted: Option<i32>, scheduled: Option<String>) -> Result<Self> {
        let refuse = |number, why| ErrorKind::Unusable.because(format!("{}={number}: {why}", NODE.name));
        if let Some(number @ ..0) = wanted {
            return Err(refuse(number, "the Vector Engine is turned off".to_owned()));
        }
        let Some(list) = scheduled else {
            let number = wanted.unwrap_or(0);
            return Ok(Self { number, index: number });
        };
        let numbers: std::result::Result<Vec<i32>, _> = list.split_whitespace().map(str::parse).collect();
        let numbers = numbers.context(ErrorKind::Unusable, &format!("{SCHEDULED}={list}"))?;
        let number = wanted.or(numbers.first().copied()).unwrap_or(0);
        match numbers.iter().position(|&listed| listed == number) {
            Some(index) => Ok(Self { number, index: index as i32 }),
            None => Err(refuse(number, format!("the scheduler gave this job only {list}"))),
        }
    }
}

fn parse<T: FromStr<Err: Display>>(
    setting: &Setting,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<T>> {
    let value = variable(&setting.name).unwrap_or_else(|| setting.default.to_string());
    let parsed = (!value.is_empty()).then(|| value.parse()).transpose();
    parsed.context(ErrorKind::Unusable, &format!("{}={value}", setting.name))
}
