//! A lookup has two rounds: ids to their owners, and vectors back. Its gradient has one, to the owners.

mod batch;
mod route;
mod vectors;

use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use tfwire::{Buffer, Result};

pub use self::batch::{Batch, Combiner, Samples};
use self::vectors::{Packer, Vectors, unpack};
use crate::matrix::{Matrix, floats};
use crate::parcels::{Parcels, encode};
use crate::{Exchange, Rows, Table, invalid, shard_lock};

/// The result of a lookup.
pub struct Found {
    /// For each table, a float32 vector for each sample.
    pub vectors: Vec<Buffer>,
    /// What [`Exchange::gradient`] needs to know of it.
    pub trace: Vec<u8>,
}

/// The gradient, of the sum of all ranks' losses, for this rank's part of a table.
pub struct Gradient {
    /// Distinct rows of a static table's shard, or keys of a dynamic table.
    pub indices: Vec<i64>,
    /// A float32 row for each.
    pub values: Buffer,
}

#[derive(Serialize, Deserialize)]
struct Request {
    /// The first rank's names the later rounds, so that those of different lookups are never matched.
    serial: u64,
    tables: String,
    bags: Vec<Matrix>,
}

#[derive(Serialize, Deserialize)]
struct Trace {
    serial: u64,
    ranks: usize,
    /// The rest is for each table.
    samples: Vec<usize>,
    asked: Vec<Vectors>,
    served: Vec<Vectors>,
}

impl Exchange<'_> {
    /// Looks up a batch in each table. The ranks give the same tables, and batches of any sizes.
    ///
    /// What is wrong at one rank, such as an id that its table lacks, is an error at all.
    pub fn lookup(&self, lookups: &[(Table, Batch)]) -> Result<Found> {
        let ranks = self.place().size;
        let (parcels, asked) = self.trade("ids", || self.ask(lookups))?;
        let requests: Vec<Request> = parcels.messages()?;
        self.check_agreement(requests.iter().map(|it| &it.tables))?;
        let serial = requests[0].serial;
        let round = format!("vectors of lookup {serial}");
        let (parcels, served) = self.committed().trade(&round, || self.serve(lookups, requests))?;

        let samples: Vec<_> = lookups.iter().map(|(_, batch)| batch.samples.count()).collect();
        let received = unpack(&parcels, &asked, ranks)?;
        let combine = |index: usize| asked[index].gather(&received[index], samples[index], self);
        let vectors = (0..lookups.len()).map(combine).collect::<Result<_>>()?;
        Ok(Found { vectors, trace: encode(&Trace { serial, ranks, samples, asked, served })? })
    }

    /// Takes the gradients of a lookup's vectors back to the owners of the rows.
    pub fn gradient(&self, trace: &[u8], upstream: &[&[f32]]) -> Result<Vec<Gradient>> {
        let trace = postcard::from_bytes(trace).ok().filter(|it: &Trace| it.ranks == self.place().size);
        let Trace { serial, ranks, samples, asked, served } =
            trace.ok_or_else(|| invalid("that is not the trace of a lookup in this group"))?;
        let (parcels, ()) = self.trade(&format!("gradient of lookup {serial}"), || {
            let due = asked.iter().zip(&samples).map(|(it, samples)| samples * it.dimension);
            if !upstream.iter().map(|it| it.len()).eq(due) {
                return Err(invalid("the gradients do not have the shapes of the lookup's results"));
            }
            let mut packer = Packer::new(&asked, self)?;
            asked.iter().zip(upstream).for_each(|(vectors, rows)| packer.pack(vectors, rows, self));
            Ok((packer.finish(), ()))
        })?;
        let received = unpack(&parcels, &served, ranks)?;
        let merge = |(mut vectors, received): (Vectors, Vec<&[f32]>)| {
            let indices = vectors.matrix.compact_all();
            Ok(Gradient { values: vectors.gather(&received, indices.len(), self)?, indices })
        };
        served.into_iter().zip(received).map(merge).collect()
    }

    fn ask(&self, lookups: &[(Table, Batch)]) -> Result<(Parcels, Vec<Vectors>)> {
        static LOOKUPS: AtomicU64 = AtomicU64::new(0);
        let (place, serial) = (self.place(), LOOKUPS.fetch_add(1, Ordering::Relaxed));
        let (mut bags, mut asked) = (vec![Vec::new(); place.size], Vec::new());
        for (table, batch) in lookups {
            table.check(&table.rows, place)?;
            let (requests, vectors) = route::route(table, batch, place.size)?;
            bags.iter_mut().zip(requests).for_each(|(bags, request)| bags.push(request));
            asked.push(vectors);
        }
        let tables = lookups.iter().map(|it| it.0.to_string()).collect::<Vec<_>>().join(", ");
        let requests = bags.into_iter().map(|bags| Request { serial, tables: tables.clone(), bags });
        Ok((Parcels::of(self.pool, requests)?, asked))
    }

    fn serve(&self, lookups: &[(Table, Batch)], requests: Vec<Request>) -> Result<(Parcels, Vec<Vectors>)> {
        let mut served: Vec<_> = lookups.iter().map(|(table, _)| Vectors::new(table.dimension)).collect();
        for request in requests {
            served.iter_mut().zip(&request.bags).try_for_each(|(vectors, bags)| vectors.add_rank(bags))?;
        }
        let mut packer = Packer::new(&served, self)?;
        for ((table, _), vectors) in lookups.iter().zip(&mut served) {
            match &table.rows {
                Rows::Static { shard, .. } => {
                    let stride = table.placement.stride(self.place().size);
                    vectors.matrix.columns.iter_mut().for_each(|id| *id /= stride);
                    let _lock = shard_lock::read(shard);
                    packer.pack(vectors, shard, self);
                }
                Rows::Dynamic(dynamic) => {
                    // From a copy, because a later key of the batch may evict an earlier one.
                    let keys = vectors.matrix.compact_all();
                    let mut rows = floats(self.pool, keys.len(), table.dimension)?;
                    dynamic.read(&keys, bytemuck::cast_slice_mut(&mut rows), self.workers)?;
                    packer.pack(vectors, bytemuck::cast_slice(&rows), self);
                    vectors.matrix.columns.iter_mut().for_each(|column| *column = keys[*column as usize]);
                }
            }
        }
        Ok((packer.finish(), served))
    }
}
