//! All-reduce and its relatives, over any transport of tfwire.
//!
//! The ranks of a [`Group`] start [`Collective`]s in any order, and those of one name are matched.
//! Every rank gets the same bits, in every run: the order in which an element is reduced depends on
//! its tensor and on the group's hosts, and not on the algorithm.
//!
//! ```
//! use tfwire::{Runtime, Settings};
//! use tfwire_collectives::{Collective, DType, Operation, Reduction, World};
//!
//! // Under `tfwire run`, mpirun or Slurm this finds the other ranks.
//! let world = World::join(&Runtime::new(Settings::from_env()?))?;
//! let sum = Collective::new("votes", Operation::AllReduce(Reduction::Sum));
//! let total = world.group().run(sum.tensor(DType::U8, [2], vec![1, 0]))?;
//! assert_eq!(*total.data, [world.size() as u8, 0]);
//! # Ok::<(), tfwire::Error>(())
//! ```

mod arena;
mod collective;
mod coordinator;
mod elastic;
mod executor;
mod gpu;
mod group;
mod member;
mod monitor;
mod network;
mod node;
mod protocol;
mod reduce;
mod rosters;
mod schedule;
mod world;

pub use collective::{Collective, CollectiveId, Operation, Outcome};
pub use gpu::{GpuOutput, GpuTensors, find_nccl};
pub use group::{Group, Listing, Request};
pub use member::Member;
pub use monitor::{GpuPath, Span, Stats, observe, stats};
pub use node::Node;
pub use reduce::{DType, Reduction};
pub use rosters::{Answer, Decision, Rosters};
pub use world::World;

/// A member's place in its group.
type Rank = usize;
