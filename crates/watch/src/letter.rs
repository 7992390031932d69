//! What ranks that wait tell each other.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::fact::{CallId, Fact};
use crate::needs::{Medium, Need};
use crate::{Lookout, process};

/// The most that [`Lookout::questions`] gives for one peer.
pub const MAX_QUESTION_BYTES: usize = 1000;
/// The most that [`Lookout::answer`] gives. It bounds the length of a cycle that can be found.
pub const MAX_ANSWER_BYTES: usize = 15 << 10;
/// In one letter.
const MOST_QUESTIONS: usize = 4;

/// Ranks, each with the number of others through which word of it has come.
pub type Trail = Vec<(usize, u8)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub call: CallId,
    pub label: String,
    pub timeout: Option<Duration>,
    pub need: Need,
    /// The call needs whatever any other rank's part in it needs.
    pub needs_all: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub call: CallId,
    pub need: Need,
    /// If the peer waits in the same call, those who are missing from that.
    pub late: Option<Trail>,
    /// If it waits in any call on this communicator, those at the ends of its chains of waits.
    pub roots: Option<Trail>,
    pub facts: Vec<Fact>,
}

/// Carries letters among ranks that share memory. No thread attends to it: any that waits does, for all its process.
pub trait Post: Send + Sync {
    /// Passes on the answers that have come, answers the questions that have, and asks the rank's own.
    fn exchange(&self, lookout: &Lookout);
}

impl Lookout {
    /// Has `post` carry the letters of the waits in shared memory.
    pub fn use_post(&self, post: impl Post + 'static) {
        let _ = self.post.set(Box::new(post));
    }

    /// A letter for each peer that the waits in `medium` need. Send a peer no other until it has answered.
    pub fn questions(&self, medium: Medium) -> Vec<(usize, Vec<u8>)> {
        let state = self.state();
        let cases = state.cases.iter().filter(|case| case.medium == medium);
        let mut all = Vec::from_iter(cases.flat_map(|case| case.questions(self.timeout)));
        all.sort_by_key(|(peer, _)| *peer);
        let letter = |to_one: &[(usize, Question)]| {
            let questions = Vec::from_iter(to_one.iter().take(MOST_QUESTIONS).map(|(_, question)| question));
            (to_one[0].0, postcard::to_stdvec(&questions).expect("a question is plain data"))
        };
        all.chunk_by(|a, b| a.0 == b.0).map(letter).filter(|(_, bytes)| bytes.len() <= MAX_QUESTION_BYTES).collect()
    }

    /// The answer to a letter of `peer`'s. A garbled one gets an answer that says nothing.
    pub fn answer(&self, peer: usize, letter: &[u8]) -> Vec<u8> {
        let letter = Some(letter).filter(|letter| letter.len() <= MAX_QUESTION_BYTES && peer < self.counts.size());
        let questions: Vec<Question> = letter.and_then(|it| postcard::from_bytes(it).ok()).unwrap_or_default();
        let (scene, room) =
            (process::Scene::recent(), MAX_ANSWER_BYTES / questions.len().clamp(1, MOST_QUESTIONS) - 16);
        let reply = |question| {
            let mut reply = self.reply(peer, question, &scene);
            while postcard::to_stdvec(&reply).is_ok_and(|bytes| bytes.len() > room) && !reply.facts.is_empty() {
                reply.facts.truncate(reply.facts.len() * 7 / 8);
            }
            reply
        };
        postcard::to_stdvec(&Vec::from_iter(questions.iter().take(MOST_QUESTIONS).map(reply)))
            .expect("it is plain data")
    }

    /// Takes `peer`'s answer.
    pub fn hear(&self, peer: usize, answer: &[u8]) {
        let answer = Some(answer).filter(|answer| answer.len() <= MAX_ANSWER_BYTES);
        let replies: Vec<Reply> = answer.and_then(|it| postcard::from_bytes(it).ok()).unwrap_or_default();
        for mut reply in replies {
            let trails = reply.late.iter_mut().chain(&mut reply.roots);
            trails.for_each(|trail| trail.retain(|(rank, _)| *rank < self.counts.size()));
            let reply = Arc::new(reply);
            self.state().cases.iter_mut().for_each(|case| case.hear(peer, &reply));
        }
    }
}
