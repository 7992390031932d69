//! An exchange among ranks on GPUs: it launches the kernels of `kernels/moe/exchange.cu`.
//!
//! Only one of them waits, and its blocks do not need each other, so it runs beside anything. Where ranks share a GPU,
//! a barrier of the communicator comes before it: that knows how threads and processes can wait there, and once it has
//! passed, the kernel needs nothing more of another rank's kernels.

use std::collections::HashSet;

use oxccl::Communicator;
use oxccl::device_api::{Requirements, Resource};
use oxccl::raw::Call;
use oxccl_core::{DataType, Result, StreamHandle};
use oxccl_gpu::device_api::{NARRATOR, Narrator};
use oxccl_gpu::{Function, Gpu};

use super::layout::{ALIGNMENT, Job, Layout, Progress};
use super::{Arrivals, Combine, Dispatch, fault};

/// `kThreads`.
const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;
/// Blocks that wait in GIN move its bytes, and this many fill PCIe.
const GIN_BLOCKS: usize = 16;

pub struct OnGpu {
    gpu: Gpu,
    /// With all that calls have in common.
    job: Job,
    kernels: Kernels,
    threads: usize,
    most_blocks: usize,
    /// 0 if every rank is in this one's LSA team.
    gin_blocks: usize,
    pub shares_gpus: bool,
}

struct Kernels {
    route: Function,
    send_tokens: Function,
    send_results: Function,
    flush: Function,
    await_ranks: Function,
    deliver: Function,
    sum: Function,
}

impl OnGpu {
    /// Every rank calls this. `all` has the identity of each one's GPU.
    pub fn open(comm: &Communicator, (gpu, all): (Gpu, &[[u8; 16]]), layout: Layout, dtype: DataType) -> Result<Self> {
        NARRATOR.get_or_init(|| Narrator { call: fault::name, fault: fault::explain });
        // The others would wait for ever for a rank that has no kernels.
        let program = crate::kernels::load(gpu, "exchange.cu").map_err(|error| comm.fail(error))?;
        let find = |name: &str| program.function(&format!("oxccl_exchange_{name}")).map_err(|error| comm.fail(error));
        let kernels = Kernels {
            route: find("route")?,
            send_tokens: find("send_tokens")?,
            send_results: find("send_results")?,
            flush: find("flush")?,
            await_ranks: find("await_ranks")?,
            deliver: find("deliver")?,
            sum: find("sum")?,
        };

        let (size, needs_gin) = (comm.size() as u64, comm.lsa_size()? < comm.size());
        let (rows, padded) = (u64::from(layout.max_rows), |bytes: u64| bytes.next_multiple_of(ALIGNMENT as u64));
        let runs = padded(size_of::<Progress>() as u64);
        let halves = runs + padded((u64::from(layout.experts).div_ceil(size) * size + 1) * size_of::<u32>() as u64);
        let staging = halves + 2 * layout.half_bytes;
        let staged_values = staging + layout.body + padded(rows * layout.row_bytes() as u64);
        let staging_end = (staging + layout.half_bytes).max(staged_values + rows * size_of::<f32>() as u64);
        let bytes = if needs_gin { staging_end } else { staging } as usize;
        let resources = vec![Resource { bytes, alignment: ALIGNMENT, ..Resource::default() }];
        let created =
            comm.create_dev_comm(&Requirements { connects_gin: needs_gin, resources, ..Default::default() })?;

        let start = created.grants[0].offset() as u64;
        let job = Job {
            comm: created.comm,
            layout,
            progress: start,
            runs: start + runs,
            halves: start + halves,
            staging: start + staging,
            staged_values: start + staged_values,
            is_bf16: (dtype == DataType::Bf16).into(),
            ..Job::default()
        };
        Ok(Self {
            gpu,
            job,
            kernels,
            threads: THREADS.min(program.threads_per_block),
            most_blocks: BLOCKS_PER_MULTIPROCESSOR * program.multiprocessors,
            gin_blocks: if needs_gin { GIN_BLOCKS.min(program.multiprocessors.div_ceil(2)) } else { 0 },
            shares_gpus: HashSet::<_>::from_iter(all).len() < all.len(),
        })
    }

    pub fn close(&self, comm: &Communicator) -> Result<()> {
        let is_idle = comm.check().is_ok() && self.gpu.await_idleness(|| comm.check().is_ok());
        if is_idle { comm.destroy_dev_comm(&self.job.comm) } else { Ok(()) }
    }

    /// # Safety
    /// As for `Exchange::send_dispatch`, and the call is validated.
    pub unsafe fn send_dispatch(&self, call: &Dispatch, stream: StreamHandle) -> Result<()> {
        let (job, Layout { experts, ranks, .. }) = (self.dispatch_job(call), self.job.layout);
        // SAFETY: the caller's promise.
        unsafe {
            if !call.reuses_routing {
                self.launch(self.kernels.route, (experts + ranks + 1) as usize, &job, stream)?;
            }
            self.launch(self.kernels.send_tokens, call.tokens, &job, stream)
        }
    }

    /// # Safety
    /// As for `Exchange::count_rows`. `offsets` may be null.
    pub unsafe fn await_dispatch(
        &self,
        comm: &Communicator,
        call: &Dispatch,
        offsets: *mut i32,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.await_ranks(comm, &Job { offsets: offsets as u64, ..self.dispatch_job(call) }, stream) }
    }

    /// # Safety
    /// As for `Exchange::receive_dispatch`. The arrivals are validated, and the dispatch has been awaited.
    pub unsafe fn deliver(&self, call: &Dispatch, arrivals: &Arrivals, stream: StreamHandle) -> Result<()> {
        let job = Job {
            capacity: self.bounded(arrivals.capacity),
            output: arrivals.rows as u64,
            output_scales: arrivals.scales as u64,
            output_values: arrivals.values as u64,
            offsets: arrivals.offsets as u64,
            ..self.dispatch_job(call)
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(self.kernels.deliver, job.capacity as usize, &job, stream) }
    }

    /// # Safety
    /// As for `Exchange::send_combine`, and the call is validated.
    pub unsafe fn send_combine(&self, call: &Combine, stream: StreamHandle) -> Result<()> {
        let job = self.combine_job(call);
        match job.layout.ranks {
            1 => Ok(()),
            // SAFETY: the caller's promise.
            _ => unsafe { self.launch(self.kernels.send_results, job.capacity as usize, &job, stream) },
        }
    }

    /// # Safety
    /// As for `Exchange::receive_combine`, and the call has been sent.
    pub unsafe fn receive_combine(&self, comm: &Communicator, call: &Combine, stream: StreamHandle) -> Result<()> {
        let job = self.combine_job(call);
        let stretches = if call.carries.rows() { (job.layout.hidden as usize / 8).div_ceil(self.threads) } else { 1 };
        // SAFETY: the caller's promise.
        unsafe {
            if job.layout.ranks > 1 {
                self.await_ranks(comm, &job, stream)?;
            }
            self.launch(self.kernels.sum, call.tokens * stretches, &job, stream)
        }
    }

    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn await_ranks(&self, comm: &Communicator, job: &Job, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.shares_gpus {
                if self.gin_blocks > 0 {
                    self.launch(self.kernels.flush, self.gin_blocks, job, stream)?;
                }
                comm.submit(&Call::barrier().with_stream(stream))?;
            }
            self.launch(self.kernels.await_ranks, self.gin_blocks, job, stream)
        }
    }

    fn dispatch_job(&self, call: &Dispatch) -> Job {
        Job {
            form: call.form(),
            tokens: call.tokens as u32,
            routing: call.routing as u64,
            ids: call.ids as u64,
            input: call.input as u64,
            input_scales: call.input_scales as u64,
            input_values: call.values as u64,
            ..self.job
        }
    }

    fn combine_job(&self, call: &Combine) -> Job {
        Job {
            form: call.form(),
            tokens: call.tokens as u32,
            capacity: self.bounded(call.rows_held()),
            routing: call.routing as u64,
            weights: call.weights as u64,
            input: call.rows as u64,
            input_values: call.row_values as u64,
            output: call.output as u64,
            output_values: call.values as u64,
            ..self.job
        }
    }

    fn bounded(&self, rows: usize) -> u32 {
        rows.min(self.job.layout.max_rows as usize) as u32
    }

    /// Each block takes every so-manyth of the `items`.
    ///
    /// # Safety
    /// The job's buffers and the stream live until the kernel ends.
    unsafe fn launch(&self, kernel: Function, items: usize, job: &Job, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise. The exchange's own memory outlives its kernels.
        unsafe { kernel.launch((items.clamp(1, self.most_blocks), self.threads), job, stream) }
    }
}
