//! What the ranks do in each model.

mod collectives;
mod messages;
mod stream;

/// Runs `body` with each of `ranks` on a thread of its own.
fn on_each<T: 'static>(ranks: impl IntoIterator<Item = T>, body: impl Fn(usize, T) + Copy + 'static) {
    let start = |(index, rank)| {
        let work = OnOneThread(move || body(index, rank));
        loom::thread::Builder::new().stack_size(1 << 14).spawn(move || { work }.0())
    };
    Vec::from_iter(ranks.into_iter().enumerate().map(start)).into_iter().for_each(|it| it.unwrap().join().unwrap());
}

struct OnOneThread<T>(T);

// SAFETY: loom's threads all take turns on one real thread.
unsafe impl<T> Send for OnOneThread<T> {}
