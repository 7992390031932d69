//! Many short jobs, each with one fault at a random moment.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use fastrand::Rng;

use crate::rank::pick;
use crate::trial::{Cycle, Fault, Field, Flaw, Moment, Platform, SILENCE, Trial};
use crate::{lab, report, runner};

const STEPS: u64 = 24;

#[derive(Args)]
pub struct Chaos {
    /// Chooses every trial
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults
    #[arg(long, default_value_t = 2000)]
    trials: usize,
    /// Start no more after so many seconds
    #[arg(long)]
    seconds: Option<u64>,
    /// How many run at once. They mostly sleep
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Where they run. A name that is repeated gets more of them
    #[arg(long, value_delimiter = ',', default_value = "host,host,host,hosts,hosts,hosts,switch,switch,sim,sim-hosts")]
    platforms: Vec<Platform>,
    /// Only these faults
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Kind>,
    /// Seconds with no news that count as a hang
    #[arg(long, default_value_t = 60)]
    hang: u64,
    /// Also fail if an error, an abort or a destroy takes longer than promised, or a run is repeated. It needs an idle
    /// machine
    #[arg(long)]
    timed: bool,
    /// Have a rank do this wrong, which must fail the trials
    #[arg(long)]
    flaw: Option<Flaw>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    Kill,
    Abort,
    Revoke,
    Mismatch,
    Deadlock,
    Pause,
    Stop,
    Cut,
    Sever,
    Reset,
}

impl Kind {
    pub fn of(fault: Fault) -> Option<Self> {
        Some(match fault {
            Fault::Kill => Self::Kill,
            Fault::Abort => Self::Abort,
            Fault::Revoke => Self::Revoke,
            Fault::Mismatch(_) => Self::Mismatch,
            Fault::Deadlock(_) => Self::Deadlock,
            Fault::Pause(_) => Self::Pause,
            Fault::Stop => Self::Stop,
            Fault::Cut => Self::Cut,
            Fault::Sever(_) => Self::Sever,
            Fault::Reset => Self::Reset,
            Fault::None | Fault::Limit { .. } => return None,
        })
    }

    /// Its share of the trials on `platform`.
    fn weight(self, platform: Platform) -> usize {
        let has_tcp = matches!(platform, Platform::Hosts | Platform::SimHosts | Platform::CudaHosts);
        match self {
            Self::Kill => 6,
            Self::Mismatch => 4,
            Self::Abort => 3,
            Self::Pause | Self::Stop => 2,
            Self::Revoke | Self::Deadlock => 1,
            Self::Cut if platform == Platform::Switch => 14,
            Self::Sever if platform == Platform::Switch => 5,
            Self::Reset if has_tcp && lab::obstacle().is_none() => 4,
            _ => 0,
        }
    }
}

impl Chaos {
    pub fn run(mut self) -> Result<()> {
        if let Some(obstacle) = lab::obstacle() {
            println!("Skipped: the switch, resets and a small /dev/shm, since {obstacle}");
            self.platforms.retain(|&platform| platform != Platform::Switch);
        }
        let platforms: Vec<_> = self.platforms.iter().copied().filter(|&it| !self.kinds(it).is_empty()).collect();
        ensure!(!platforms.is_empty(), "none of the --platforms can have any of the --faults");
        runner::warm_up(&platforms)?;
        let mut random = Rng::with_seed(self.seed);
        let trials = (0..self.trials).map(|index| self.draw(&mut random.fork(), platforms[index % platforms.len()]));
        let start = Instant::now();
        let trials = trials.take_while(|_| self.seconds.is_none_or(|seconds| start.elapsed().as_secs() < seconds));
        let verdicts = runner::run_all(trials, self.jobs.into())?;
        println!("{} trials in {} s\n", verdicts.len(), start.elapsed().as_secs());
        let late = report::print(&verdicts);
        late.iter().filter(|_| self.timed).for_each(|trial| println!("{trial}"));
        runner::conclude(&verdicts)?;
        ensure!(late.is_empty() || !self.timed, "{} trials were over a limit of time", late.len());
        Ok(())
    }

    fn kinds(&self, platform: Platform) -> Vec<Kind> {
        let chosen = if self.faults.is_empty() { Kind::value_variants() } else { &self.faults };
        chosen.iter().flat_map(|&kind| vec![kind; kind.weight(platform)]).collect()
    }

    fn draw(&self, random: &mut Rng, platform: Platform) -> Trial {
        let is_light = platform.has_gpu() || platform == Platform::Roce;
        let size = if is_light { random.usize(2..=4) } else { random.usize(2..=6) };
        let count = if platform.has_hosts() { random.usize(2..=size) } else { 1 };
        let mut hosts: Vec<_> = (0..size).map(|rank| rank % count).collect();
        random.shuffle(&mut hosts);
        let victim = random.usize(..size);
        let afar: Vec<_> = (0..size).filter(|&rank| hosts[rank] != hosts[victim]).collect();
        let fault = match pick(random, &self.kinds(platform)) {
            Kind::Kill => Fault::Kill,
            Kind::Abort => Fault::Abort,
            Kind::Revoke => Fault::Revoke,
            Kind::Deadlock => Fault::Deadlock(pick(random, Cycle::value_variants())),
            Kind::Mismatch => Fault::Mismatch(pick(random, Field::value_variants())),
            // Some outlast the time after which a host would count as silent.
            Kind::Pause if platform == Platform::Switch => Fault::Pause(random.u64(..2000 * SILENCE)),
            Kind::Pause => Fault::Pause(random.u64(..500)),
            Kind::Stop => Fault::Stop,
            Kind::Cut => Fault::Cut,
            Kind::Sever => Fault::Sever(pick(random, &afar)),
            Kind::Reset => Fault::Reset,
        };
        let is_anywhere =
            !matches!(fault, Fault::Mismatch(_) | Fault::Deadlock(_) | Fault::Revoke) && self.flaw.is_none();
        // Delays of every order of magnitude, up to about the time that the phase takes.
        let (moment, most_bits) = match random.u8(..8) {
            0 | 1 if is_anywhere => (Moment::SetUp, if is_light { 17 } else { 14 }),
            2 if is_anywhere => (Moment::Teardown, if is_light { 14 } else { 10 }),
            _ => (Moment::Step(random.u64(..STEPS * 3 / 4)), 12),
        };
        let delay_bits = random.u32(most_bits - 6..=most_bits);
        let is_fatal = !matches!(fault, Fault::Pause(_) | Fault::Sever(_) | Fault::Reset);
        let recovers = is_fatal && matches!(moment, Moment::Step(_)) && self.flaw.is_none() && random.bool();
        let second_victim = (victim + random.usize(1..size)) % size;
        Trial {
            recovers,
            second_victim: Some(second_victim)
                .filter(|_| recovers && fault == Fault::Kill && size > 2 && random.bool()),
            maker: random.usize(..size),
            fault,
            victim,
            moment,
            delay_us: random.u64(..1 << delay_bits),
            stagger_us: pick(random, &[0, 2000, 20_000]),
            lingers: random.bool(),
            forks: !platform.has_gpu() && fault != Fault::Deadlock(Cycle::Communicators) && random.u8(..6) == 0,
            unprivileged: !is_light && random.bool(),
            // A host must be found silent before a wait for it times out.
            timeout: if matches!(fault, Fault::Cut | Fault::Sever(_)) {
                SILENCE + 3
            } else if is_light {
                4
            } else {
                2
            },
            hang: self.hang,
            flaw: self.flaw,
            ..Trial::new(random.u64(..), platform, hosts, STEPS)
        }
    }
}
