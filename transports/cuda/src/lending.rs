use std::sync::OnceLock;

use tfwire_api::{Host, Level, Link, MemoryKind, MemoryKinds, Op, Result, Side};

use crate::{Allocation, Entered, Gpu, may_move_directly, probe};

/// Keeps the right CUDA context current for a link that passes GPU memory to a library, such as UCX or MPI.
/// Such a library copies on the thread that calls it, and expects a context there.
#[derive(Clone, Copy, Default)]
pub struct Lending(Option<Gpu>);

impl Lending {
    /// The kinds of memory that such a library could take at best. A CUDA-aware one ties its streams to the
    /// first context that it sees, so a process with several GPUs gives it only host memory. [`Trial`] finds
    /// out what it really takes.
    pub fn kinds(knows_cuda: bool) -> MemoryKinds {
        let takes_cuda = knows_cuda && Gpu::in_use().is_ok_and(|gpus| gpus.len() == 1);
        if takes_cuda { MemoryKinds::HOST.with(MemoryKind::Cuda) } else { MemoryKinds::HOST }
    }

    /// Notes the GPU, if any, that `op` has memory on, and then [enters](Self::enter).
    pub fn enter_for(&mut self, op: Op<'_>) -> Result<Option<Entered>> {
        if let Op::Send(&[memory]) | Op::Recv(&[memory]) = op
            && memory.kind == MemoryKind::Cuda
        {
            self.0 = Some(Allocation::of(memory)?.gpu);
        }
        self.enter()
    }

    /// Enters the context of the GPU that was last seen. Does not call the driver before one has been.
    pub fn enter(&self) -> Result<Option<Entered>> {
        self.0.map(Gpu::enter).transpose()
    }
}

/// A one-time test of whether a library moves GPU memory. Being built for CUDA does not prove that.
#[derive(Default)]
pub struct Trial {
    outcome: OnceLock<Result<()>>,
    explained: OnceLock<()>,
}

impl Trial {
    /// One that has not run.
    pub const fn new() -> Self {
        Self { outcome: OnceLock::new(), explained: OnceLock::new() }
    }

    /// The kinds of memory that a new link of the library `name` may be given. If a CUDA-aware library gets
    /// no GPU memory, the reason is logged once.
    ///
    /// The first time that a GPU is in use, two links from `make_link` are made to transfer its memory.
    pub fn kinds(
        &self,
        host: &dyn Host,
        (name, knows_cuda): (&str, bool),
        make_link: &dyn Fn(Side, MemoryKinds) -> Result<Box<dyn Link>>,
    ) -> MemoryKinds {
        if !knows_cuda || !may_move_directly(host) {
            return MemoryKinds::HOST;
        }
        let (Ok(gpus), kinds) = (Gpu::in_use(), Lending::kinds(true)) else { return MemoryKinds::HOST };
        let why = match gpus[..] {
            // The probe would make a context, which takes hundreds of megabytes.
            _ if !gpus.iter().any(|gpu| gpu.is_active()) => {
                "no GPU was in use when the peer connected".into()
            }
            [gpu] => match self.outcome.get_or_init(|| probe::run(gpu, &|side| make_link(side, kinds))) {
                Ok(()) => return kinds,
                Err(cause) => format!("it failed a probe: {cause}"),
            },
            _ => "the process uses several GPUs".into(),
        };
        self.explained.get_or_init(|| {
            host.log(Level::Info, &format!("{name} has GPU memory staged through the host: {why}"));
        });
        MemoryKinds::HOST
    }
}
