//! Four processes train a classifier. Rank 0 is killed in mid-training, the other three shrink and go on, and later
//! they grow back to four.
//!
//!     cargo run --release -p oxccl --example elastic_training
//!
//! Gradients are summed as integers, so it does not matter how a batch is shared out. The program checks that every
//! rank ends with the very weights that one undisturbed rank gets.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use oxccl::{Communicator, Config, Device, ErrorKind, ReduceOp, UniqueId};

const RANKS: usize = 4;
const STEPS: u64 = 600;
const KILL_AT: u64 = 200;
const GROW_AT: u64 = 400;
/// "id rank", in the processes that train.
const SEAT: &str = "ELASTIC_SEAT";

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> Outcome {
    let Ok(seat) = env::var(SEAT) else { return launch() };
    let (id, rank) = seat.split_once(' ').ok_or("a seat is an id and a rank")?;
    train(Communicator::join(&id.parse()?, rank.parse()?, RANKS, &Config::new().device(Device::Cpu))?)
}

fn train(mut comm: Communicator) -> Outcome {
    let (mut model, mut replacements) = (Model::new(), Vec::new());
    model.catch_up(&comm)?;
    while model.step < STEPS {
        if (model.step, comm.rank(), comm.size()) == (KILL_AT, 0, RANKS) {
            // SAFETY: it takes no pointers.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        if model.step == GROW_AT && comm.size() < RANKS {
            let id = (comm.rank() == 0).then(UniqueId::new).transpose()?;
            if let Some(id) = &id {
                for rank in comm.size()..RANKS {
                    replacements.push(worker(id, rank)?.spawn()?);
                }
            }
            comm = comm.grow(id.as_ref(), RANKS, None)?;
            model.catch_up(&comm)?;
        }
        match model.learn(&comm) {
            Ok(loss) if comm.rank() == 0 && model.step % 100 == 0 => {
                println!("step {}: {} ranks, loss {loss:.4}", model.step, comm.size());
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::Remote => comm = recover(comm, &mut model, &error)?,
            Err(error) => return Err(error.into()),
        }
    }
    println!("{}", model.summary());
    replacements.iter_mut().try_for_each(|child| child.wait().map(drop))?;
    Ok(())
}

/// Gives a communicator of the survivors, who then all have the same model. More may be lost meanwhile.
fn recover(mut comm: Communicator, model: &mut Model, cause: &oxccl::Error) -> oxccl::Result<Communicator> {
    loop {
        comm.revoke();
        let lost = comm.lost_ranks()?;
        let outcome = comm.shrink(&lost, None).and_then(|shrunk| {
            comm = shrunk;
            model.catch_up(&comm)
        });
        match outcome {
            Ok(()) if comm.rank() == 0 => println!("{cause}\nstep {}: going on without {lost:?}", model.step),
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Remote => continue,
            Err(error) => return Err(error),
        }
        return Ok(comm);
    }
}

fn worker(id: &UniqueId, rank: usize) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(SEAT, format!("{id} {rank}"));
    Ok(command)
}

/// Starts the ranks, and judges what they print.
fn launch() -> Outcome {
    let (id, (reader, writer)) = (UniqueId::new()?, std::io::pipe()?);
    let start = |rank| Ok(worker(&id, rank)?.stdout(writer.try_clone()?).spawn()?);
    let mut workers = (0..RANKS).map(start).collect::<Outcome<Vec<_>>>()?;
    drop(writer);
    let lines = BufReader::new(reader).lines().inspect(|line| line.iter().for_each(|line| println!("{line}")));
    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    let endings = workers.iter_mut().map(|worker| worker.wait()).collect::<Result<Vec<_>, _>>()?;
    assert!(endings[0].signal() == Some(libc::SIGKILL) && endings[1..].iter().all(|it| it.success()), "{endings:?}");
    let count = |text: &str| lines.iter().filter(|line| line.contains(text)).count();
    assert_eq!([count("going on without [0]"), count("step 300: 3 ranks"), count("step 500: 4 ranks")], [1; 3]);

    let (alone, mut model) = (Communicator::local(1, &Config::new().device(Device::Cpu))?.remove(0), Model::new());
    (0..STEPS).try_for_each(|_| model.learn(&alone).map(drop))?;
    assert!(model.accuracy() > 0.95, "the model has not learnt");
    assert_eq!(count(&model.summary()), RANKS, "an undisturbed run gives {}", model.summary());
    println!("all {RANKS} ranks have the weights of an undisturbed run");
    Ok(())
}

const POINTS: usize = 180;
const CLASSES: usize = 3;
const HIDDEN: usize = 24;
/// A hidden unit has two inputs, a bias, and an output for each class.
const PER_UNIT: usize = 3 + CLASSES;
const WEIGHTS: usize = HIDDEN * PER_UNIT;
/// One in fixed point.
const UNIT: f32 = (1u64 << 32) as f32;

/// A network of one hidden layer that tells three spirals apart, with its optimiser's state.
#[derive(Clone)]
struct Model {
    step: u64,
    weights: Vec<f32>,
    momenta: Vec<f32>,
}

impl Model {
    fn new() -> Self {
        let weights = (0..WEIGHTS).map(|index| ((index * index) as f32 * 12.9898).sin()).collect();
        Self { step: 0, weights, momenta: vec![0.0; WEIGHTS] }
    }

    /// One step of gradient descent, in which each rank takes a share of the points. Returns the loss. An error
    /// changes nothing.
    fn learn(&mut self, comm: &Communicator) -> oxccl::Result<f32> {
        // The gradient, and then the loss.
        let mut sums = vec![0i64; WEIGHTS + 1];
        for (input, class) in (comm.rank()..POINTS).step_by(comm.size()).map(point) {
            let (hidden, mut errors) = self.forward(input);
            sums[WEIGHTS] += (-errors[class].ln() * UNIT) as i64;
            errors[class] -= 1.0;
            for ((unit, sums), activity) in self.weights.chunks(PER_UNIT).zip(sums.chunks_mut(PER_UNIT)).zip(hidden) {
                let slope = dot(&unit[3..], &errors) * (1.0 - activity * activity);
                let gradient = input.map(|it| it * slope).into_iter().chain(errors.map(|it| it * activity));
                sums.iter_mut().zip(gradient).for_each(|(sum, part)| *sum += (part * UNIT) as i64);
            }
        }
        comm.all_reduce_in_place(&mut sums, ReduceOp::Sum)?;
        let mean = |sum: i64| sum as f32 / UNIT / POINTS as f32;
        for ((weight, momentum), &sum) in self.weights.iter_mut().zip(&mut self.momenta).zip(&sums) {
            *momentum = 0.9 * *momentum + mean(sum);
            *weight -= 0.2 * *momentum;
        }
        self.step += 1;
        Ok(mean(sums[WEIGHTS]))
    }

    /// Copies the model of the rank that has got furthest: a call that fails on one rank may have finished on another,
    /// and a newcomer has nothing. An error changes nothing.
    fn catch_up(&mut self, comm: &Communicator) -> oxccl::Result<()> {
        let mut steps = vec![0; comm.size()];
        comm.all_gather(&[self.step], &mut steps)?;
        let root = (0..comm.size()).max_by_key(|&rank| steps[rank]).expect("there is a rank");
        let mut latest = Self { step: steps[root], ..self.clone() };
        comm.broadcast(&mut latest.weights, root)?;
        comm.broadcast(&mut latest.momenta, root)?;
        *self = latest;
        Ok(())
    }

    /// The hidden units' activities, and each class's probability.
    fn forward(&self, input: [f32; 3]) -> ([f32; HIDDEN], [f32; CLASSES]) {
        let unit = |nth: usize| &self.weights[nth * PER_UNIT..][..PER_UNIT];
        let hidden: [f32; HIDDEN] = std::array::from_fn(|nth| dot(unit(nth), &input).tanh());
        let score = |class: usize| (0..HIDDEN).map(|nth| unit(nth)[3 + class] * hidden[nth]).sum::<f32>().exp();
        let scores: [f32; CLASSES] = std::array::from_fn(score);
        (hidden, scores.map(|score| score / scores.iter().sum::<f32>()))
    }

    fn accuracy(&self) -> f32 {
        (0..POINTS).map(point).filter(|&(input, class)| self.forward(input).1[class] > 0.5).count() as f32
            / POINTS as f32
    }

    fn summary(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.weights.iter().for_each(|weight| weight.to_bits().hash(&mut hasher));
        format!("accuracy {:.1}%, weights {:016x}", 100.0 * self.accuracy(), hasher.finish())
    }
}

/// The coordinates of a point, with a 1 for the bias, and the spiral that it is on.
fn point(index: usize) -> ([f32; 3], usize) {
    let (class, radius) = (index % CLASSES, 0.2 + 1.8 * index as f32 / POINTS as f32);
    let angle = 2.5 * radius + class as f32 * std::f32::consts::TAU / CLASSES as f32;
    ([radius * angle.cos(), radius * angle.sin(), 1.0], class)
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
