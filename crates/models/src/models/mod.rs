//! What the ranks do in each model.

mod collectives;
mod messages;
mod seat;
mod stream;

/// Runs `body` with each of `ranks` on a thread of its own.
fn on_each<T: 'static, U: 'static>(
    ranks: impl IntoIterator<Item = T>,
    body: impl Fn(usize, T) -> U + Copy + 'static,
) -> Vec<U> {
    let start = |(index, rank)| {
        let work = OnOneThread(move || body(index, rank));
        loom::thread::Builder::new().stack_size(1 << 14).spawn(move || OnOneThread({ work }.0()))
    };
    Vec::from_iter(ranks.into_iter().enumerate().map(start))
        .into_iter()
        .map(|it| it.unwrap().join().unwrap().0)
        .collect()
}

struct OnOneThread<T>(T);

// SAFETY: loom's threads all take turns on one real thread.
unsafe impl<T> Send for OnOneThread<T> {}
