//! How a hub finds the hubs of other hosts, by way of the matchmaker.

use std::mem;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use oxccl_core::{Error, ErrorKind, Result, error, log};
use rustix::event::PollFlags;

use crate::Port;
use crate::dial::Dialling;
use crate::door::{Entrance, Seeker};
use crate::excuse::Excuses;
use crate::id::Venue;
use crate::link::Link;
use crate::matchmaker::{self, Answer, Request};
use crate::message::{Message, Missing, claimed_late};
use crate::socket::{TICK, ready};
use crate::wait::SetUpWait;

/// Ranks that are all on this host and come together never trouble the matchmaker.
const HEAD_START: Duration = Duration::from_millis(5);
/// The longest pause between calls at an address where rank 0 does not listen yet.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// For word of a failure to reach the matchmaker.
const TIME_FOR_NEWS: Duration = Duration::from_millis(100);

pub struct Uplink {
    seeker: Seeker,
    venue: Venue,
    stage: Stage,
    pause: Duration,
    trouble: Option<String>,
    /// Its parent was gone, so it asks once more, in case that one left for a cause that the matchmaker knows. The
    /// first visit is kept open, since its end would count as this hub's.
    doubt: Option<(Error, Stage)>,
}

enum Stage {
    PausedUntil(Instant),
    Calling(Box<Dialling>),
    /// On the matchmaker's host, until another host comes.
    Watching(Link),
    CheckingIn(Link),
    /// The first hub stays in touch, to hear of others that fail before they have a parent.
    OnTop(Link),
    Joining {
        matchmaker: Link,
        parent: usize,
        dialling: Box<Dialling>,
    },
    /// The matchmaker has gone. Whoever has found this hub, or is on its host, can still come.
    Unaided,
}

impl Uplink {
    /// `None` if the id is for this network namespace alone.
    pub fn new(seeker: &Seeker) -> Option<Self> {
        let venue = seeker.id.venue();
        let is_far = matches!(&venue, Venue::Maker(contact) if !contact.is_near());
        let stage = Stage::PausedUntil(Instant::now() + if is_far { Duration::ZERO } else { HEAD_START });
        let is_needed = !matches!(venue, Venue::Here { .. });
        is_needed.then(|| Self { seeker: seeker.clone(), venue, stage, pause: HEAD_START, trouble: None, doubt: None })
    }

    /// What to poll for.
    pub fn events(&self) -> Vec<(BorrowedFd<'_>, PollFlags)> {
        match &self.stage {
            Stage::PausedUntil(_) | Stage::Unaided => Vec::new(),
            Stage::Calling(dialling) | Stage::Joining { dialling, .. } => dialling.events().collect(),
            Stage::Watching(link) | Stage::CheckingIn(link) | Stage::OnTop(link) => vec![link.event()],
        }
    }

    /// When it has something to do, whatever happens.
    pub fn alarm(&self) -> Option<Instant> {
        match &self.stage {
            Stage::PausedUntil(end) => Some(*end),
            Stage::Calling(dialling) | Stage::Joining { dialling, .. } => dialling.alarm(),
            _ => None,
        }
    }

    /// Why other hosts may not be heard from.
    pub fn trouble(&self) -> Option<&str> {
        let is_unanswered =
            matches!((&self.venue, &self.stage), (Venue::Maker(_), Stage::Calling(_) | Stage::CheckingIn(_)));
        self.trouble.as_deref().or(is_unanswered.then_some("the process that made the unique id does not answer"))
    }

    /// Does what it can without waiting, and gives the hub's parent once it has one. It opens the `entrance` for other
    /// hubs when that is first needed.
    pub fn advance(&mut self, entrance: &mut Option<Entrance>, excuses: &mut Excuses) -> Result<Option<Link>> {
        let Seeker { greeting, settings, .. } = &self.seeker;
        match &mut self.stage {
            Stage::PausedUntil(end) if Instant::now() >= *end => self.call()?,
            Stage::PausedUntil(_) | Stage::Unaided => return Ok(None),
            Stage::Calling(_) => {
                let Some(link) = self.get_through()? else { return Ok(None) };
                self.stage = Stage::Watching(link);
                let watch = Request::Watch { rank: self.seeker.greeting.rank };
                if self.is_near() { self.request(&watch)? } else { self.check_in(entrance)? }
            }
            Stage::Watching(link) | Stage::CheckingIn(link) | Stage::OnTop(link) => {
                match link.check_silence().and_then(|()| link.receive_as()) {
                    Ok(None) => return Ok(None),
                    Ok(Some(answer)) => self.hear(answer, entrance, excuses)?,
                    Err(_) => self.lose_touch(error!(Remote, "the connection to it was lost"))?,
                }
            }
            Stage::Joining { matchmaker, parent, dialling } => {
                let socket = match dialling.advance(Duration::ZERO) {
                    Ok(socket) => socket,
                    Err(cause) if cause.kind() == ErrorKind::Remote => {
                        let error = error!(Remote, "rank {parent} ended during set-up: {cause}");
                        let pause = Stage::PausedUntil(Instant::now() + TIME_FOR_NEWS);
                        self.doubt = Some((error, mem::replace(&mut self.stage, pause)));
                        return Ok(None);
                    }
                    Err(cause) => {
                        let story = format!("rank {} cannot reach rank {parent}: {cause}", greeting.rank);
                        return Err(Error::new(cause.kind(), story));
                    }
                };
                let Some(socket) = socket else { return Ok(None) };
                log!(Bootstrap, "rank {} joins the other hosts through rank {parent}", greeting.rank);
                matchmaker.send(&Request::Leave)?;
                return Ok(Some(Link::new(socket, *parent, settings.silence_timeout)?.expecting_answer_to(*greeting)));
            }
        }
        self.advance(entrance, excuses)
    }

    /// All ranks have come.
    pub fn finish(mut self, wait: &mut SetUpWait) -> Result<()> {
        self.request(&Request::Leave)?;
        // The same id may be used again at once, so the matchmaker must have forgotten this set-up. It then hangs up.
        if let (Stage::CheckingIn(link) | Stage::OnTop(link), true) = (&mut self.stage, self.seeker.id.is_reusable()) {
            while link.check_silence().and_then(|()| link.receive()).is_ok() {
                ready([link.event()], TICK)?;
                wait.check(&[], &Missing::new(&[0]), None)?;
            }
        }
        Ok(())
    }

    /// Leaves word of a failure for the other hosts, taking up to `limit` to get through.
    pub fn report(mut self, error: Error, limit: Duration) {
        let deadline = Instant::now() + limit;
        if matches!(self.stage, Stage::PausedUntil(_)) && self.trouble.is_none() && !limit.is_zero() {
            let _ = self.call();
        }
        while matches!(self.stage, Stage::Calling(_)) && Instant::now() < deadline {
            match self.get_through() {
                Ok(Some(link)) => self.stage = Stage::Watching(link),
                Ok(None) => _ = ready(self.events(), TICK),
                Err(_) => return,
            }
        }
        let _ = self.request(&Request::Fail(error.clone()));
        // A parent that saw its new child hang up would blame that, before the matchmaker's news came.
        if let Stage::Joining { parent, dialling, .. } = self.stage
            && let Some(socket) = dialling.into_answered()
        {
            let link = Link::new(socket, parent, self.seeker.settings.silence_timeout);
            let _ = link.and_then(|mut link| link.send(&Message::Failed(error)));
        }
    }

    fn is_near(&self) -> bool {
        matches!(&self.venue, Venue::Maker(contact) if contact.is_near())
    }

    fn call(&mut self) -> Result<()> {
        let dialling = matchmaker::dial(&self.seeker.id, &[], &self.seeker.settings);
        self.stage = Stage::Calling(Box::new(dialling.expect("an id with no matchmaker gets no uplink")?));
        Ok(())
    }

    fn get_through(&mut self) -> Result<Option<Link>> {
        let Stage::Calling(dialling) = &mut self.stage else { return Ok(None) };
        match (dialling.advance(Duration::ZERO), &self.venue) {
            (Ok(socket), _) => socket.map(|it| Link::new(it, 0, self.seeker.settings.silence_timeout)).transpose(),
            (Err(cause), Venue::Address { endpoint, .. }) if dialling.met_a_stranger() => Err(error!(
                InvalidUsage,
                "rank 0 is not what listens at {endpoint}: {cause}; NCCL_COMM_ID and OXCCL_SECRET must read the same \
                 on every rank, and the port must be free"
            )),
            (Err(cause), _) => self.lose_touch(cause).map(|()| None),
        }
    }

    fn lose_touch(&mut self, cause: Error) -> Result<()> {
        self.check_doubt()?;
        let (rank, is_gone) = (self.seeker.greeting.rank, cause.kind() == ErrorKind::Remote);
        let was_on_top = matches!(mem::replace(&mut self.stage, Stage::Unaided), Stage::OnTop(_));
        let trouble = match &self.venue {
            Venue::Address { endpoint, .. } if !is_gone => {
                return Err(error!(System, "rank {rank} cannot reach rank 0 at {endpoint}: {cause}"));
            }
            Venue::Address { endpoint, .. } => {
                self.pause = LONGEST_PAUSE.min(2 * self.pause);
                self.stage = Stage::PausedUntil(Instant::now() + self.pause);
                format!("rank 0 does not listen at {endpoint}")
            }
            _ if self.is_near() || was_on_top => "the unique id's maker has ended, so no other host can come".into(),
            _ => {
                let advice = if is_gone { "it must run until all ranks have joined" } else { "see NCCL_SOCKET_IFNAME" };
                let story = format!("rank {rank} cannot reach the process that made the unique id: {cause}; {advice}");
                return Err(Error::new(cause.kind(), story));
            }
        };
        self.trouble = Some(trouble);
        Ok(())
    }

    fn check_in(&mut self, entrance: &mut Option<Entrance>) -> Result<()> {
        let entrance = match entrance {
            Some(entrance) => entrance,
            None => {
                entrance.insert(Entrance::new(Port::open_tcp(self.seeker.key(), &self.seeker.settings)?, &self.seeker))
            }
        };
        self.trouble = None;
        self.restage(Stage::CheckingIn);
        self.request(&Request::CheckIn { rank: self.seeker.greeting.rank, contact: entrance.port.contact().clone() })
    }

    fn hear(&mut self, answer: Answer, entrance: &mut Option<Entrance>, excuses: &mut Excuses) -> Result<()> {
        let Seeker { greeting, settings, .. } = &self.seeker;
        match answer {
            Answer::OthersHaveCome => self.check_in(entrance)?,
            Answer::First => self.check_doubt().map(|()| self.restage(Stage::OnTop))?,
            Answer::Parent { rank, contact } => {
                self.check_doubt()?;
                let dialling = Dialling::new(&contact, self.seeker.key(), &greeting.to_bytes(), false, settings)?;
                self.restage(|matchmaker| Stage::Joining { matchmaker, parent: rank, dialling: Box::new(dialling) });
            }
            Answer::Failed(error) => return Err(error),
            Answer::Excused(excuse) => excuses.hear(excuse),
            Answer::Over => return Err(claimed_late(greeting.rank)),
        }
        Ok(())
    }

    fn check_doubt(&self) -> Result<()> {
        self.doubt.as_ref().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// Moves on, with the same link to the matchmaker.
    fn restage(&mut self, next: impl FnOnce(Link) -> Stage) {
        if let Stage::Watching(link) | Stage::CheckingIn(link) = mem::replace(&mut self.stage, Stage::Unaided) {
            self.stage = next(link);
        }
    }

    fn request(&mut self, request: &Request) -> Result<()> {
        match &mut self.stage {
            Stage::Watching(link) | Stage::CheckingIn(link) | Stage::OnTop(link) => link.send(request),
            Stage::Joining { matchmaker, .. } => matchmaker.send(request),
            Stage::PausedUntil(_) | Stage::Calling(_) | Stage::Unaided => Ok(()),
        }
    }
}
