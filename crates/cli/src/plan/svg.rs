//! The report as a picture: one rank's peers, the phases of a round, and the alternatives beside the bound.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use oxccl_plan::Topology;

use super::report::Report;
use crate::units::{bytes, counted, time};

const WIDTH: f64 = 960.0;
const MARGIN: f64 = 24.0;
const ROW: f64 = 22.0;
/// Where the bars start, and the most that they take.
const BARS: f64 = 300.0;
const BAR_ROOM: f64 = 400.0;
const HEADER: f64 = 108.0;
const PEERS: f64 = 250.0;
/// More hosts or ranks than these are left out of the drawing.
const HOSTS_DRAWN: usize = 16;
const RANKS_DRAWN: usize = 8;

const WITHIN: &str = "#1b9e77";
const BETWEEN: &str = "#2c6fbb";
const BOUND: &str = "#d95f02";
const FAINT: &str = "#b8c0c8";

pub struct Picture<'a> {
    pub report: &'a Report,
    pub topology: &'a Topology,
}

impl Display for Picture<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.report;
        let phases = HEADER + PEERS;
        let alternatives = phases + ROW * (report.phases.len() + 2) as f64;
        let height = alternatives + ROW * (report.alternatives.len() + 2) as f64;
        writeln!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">"#)?;
        writeln!(
            f,
            "<style>text{{font:13px sans-serif;fill:#222}} .title{{font-size:18px}} .title,.heading{{font-weight:bold}}"
        )?;
        writeln!(f, ".label{{font-size:11px;text-anchor:middle}} path{{fill:none;stroke-width:1.4}}</style>")?;
        bar(f, 0.0, 0.0, [WIDTH, height], "white")?;
        text(f, MARGIN, 32.0, "title", report.call())?;
        text(f, MARGIN, 54.0, "", report.cluster())?;
        text(f, MARGIN, 72.0, "", format_args!("{}; {}; {}", report.algorithm, report.protocol, report.pipeline()))?;
        self.peers(f, HEADER)?;
        self.phases(f, phases)?;
        self.alternatives(f, alternatives)?;
        writeln!(f, "</svg>")
    }
}

impl Picture<'_> {
    /// A box for each host, with a dot for each rank.
    fn peers(&self, f: &mut Formatter<'_>, top: f64) -> fmt::Result {
        let (sample, topology) = (&self.report.sample, self.topology);
        let home = topology.host_of(sample.rank);
        let others =
            BTreeSet::from_iter(sample.peers.iter().map(|&peer| topology.host_of(peer)).filter(|&it| it != home));
        let (others, drawn) = (Vec::from_iter(others.iter().copied()), others.len().min(HOSTS_DRAWN - 1));
        let spread = (0..drawn).map(|index| others[index * (others.len() - 1) / (drawn - 1).max(1)]);
        let omitted = if drawn < others.len() { format!(" ({drawn} of those hosts are drawn)") } else { String::new() };
        text(f, MARGIN, top, "heading", format_args!("Connections: {}{omitted}", sample.summary()))?;

        let (pitch, first_dot) = ((WIDTH - 2.0 * MARGIN) / HOSTS_DRAWN as f64, top + 84.0);
        let (mut origin, mut dots) = ((0.0, 0.0), Vec::new());
        for (column, host) in [home].into_iter().chain(spread).enumerate() {
            let (x, members) = (MARGIN + pitch * (column as f64 + 0.5), topology.members(host));
            let mut ranks = members.to_vec();
            ranks.sort_by_key(|rank| {
                (*rank != sample.rank, members.len() > RANKS_DRAWN && !sample.peers.contains(rank))
            });
            ranks.truncate(RANKS_DRAWN);
            ranks.sort_unstable();
            bar(f, x - 23.0, first_dot - 10.0, [46.0, 14.0 * ranks.len() as f64 + 6.0], "#eef1f4")?;
            text(f, x, first_dot + 122.0, "label", format_args!("{}{host}", if column == 0 { "host " } else { "" }))?;
            for (row, rank) in ranks.into_iter().enumerate() {
                let place = (x, first_dot + 14.0 * row as f64);
                origin = if rank == sample.rank { place } else { origin };
                dots.push((place, rank));
            }
        }
        let colour = |rank| if topology.host_of(rank) == home { WITHIN } else { BETWEEN };
        for &((x, y), rank) in dots.iter().filter(|(_, rank)| sample.peers.contains(rank)) {
            let (x0, y0) = origin;
            let (left, up) = if x == x0 { (6.0 + (y - y0).abs() / 4.0, 0.0) } else { (0.0, 18.0 + (x - x0) / 14.0) };
            let controls = format!("{:.1} {:.1} {:.1} {:.1}", x0 - left, y0 - up, x - left, y - up);
            writeln!(f, r#"<path d="M{x0} {y0} C{controls} {x} {y}" stroke="{}" opacity="0.7"/>"#, colour(rank))?;
        }
        dots.into_iter().try_for_each(|((x, y), rank)| {
            let peer = if sample.peers.contains(&rank) { colour(rank) } else { FAINT };
            writeln!(
                f,
                r#"<circle cx="{x}" cy="{y}" r="4.5" fill="{}"/>"#,
                if rank == sample.rank { "#222" } else { peer }
            )
        })
    }

    fn phases(&self, f: &mut Formatter<'_>, top: f64) -> fmt::Result {
        let round = self.report.phases.iter().fold(0.0, |sum, phase| sum + phase.predicted_round_us);
        text(f, MARGIN, top, "heading", format_args!("Phases of one round, predicted to take {}", time(round)))?;
        let mut x = BARS;
        for (row, phase) in self.report.phases.iter().enumerate() {
            let (y, length) = (top + ROW * (row + 1) as f64, BAR_ROOM * phase.predicted_round_us / round.max(1e-3));
            text(f, MARGIN, y, "", format_args!("{}: {}", phase.place(), phase.name))?;
            bar(f, x, y - 12.0, [length.max(1.0), 15.0], if phase.between_hosts { BETWEEN } else { WITHIN })?;
            x += length;
            let (took, hops) = (time(phase.predicted_round_us), counted(phase.hops, "hop"));
            text(f, x + 8.0, y, "", format_args!("{took}, {hops}; {} a call", bytes(phase.bytes)))?;
        }
        Ok(())
    }

    /// The scale ends at four times the best, so that the close ones can be told apart.
    fn alternatives(&self, f: &mut Formatter<'_>, top: f64) -> fmt::Result {
        let report = self.report;
        text(f, MARGIN, top, "heading", "Predicted time of the call")?;
        let length = |us: f64| BAR_ROOM * us / (4.0 * report.predicted_us).max(1e-3);
        let y = |row: usize| top + ROW * (row + 1) as f64;
        let timed = |f: &mut Formatter<'_>, row, us, colour| {
            let (drawn, is_cut) = (length(us).clamp(1.0, BAR_ROOM), length(us) > BAR_ROOM);
            bar(f, BARS, y(row) - 12.0, [drawn, 15.0], colour)?;
            text(
                f,
                BARS + drawn + 8.0,
                y(row),
                "",
                format_args!("{}{}", time(us), if is_cut { " (off the scale)" } else { "" }),
            )
        };
        text(f, MARGIN, y(0), "", "bandwidth bound")?;
        timed(f, 0, report.bound_us, BOUND)?;
        for (row, it) in (1..).zip(&report.alternatives) {
            let is_chosen = it.algorithm == report.algorithm;
            text(f, MARGIN, y(row), if is_chosen { "heading" } else { "" }, &it.algorithm)?;
            match it.predicted_us {
                Some(us) => timed(f, row, us, if is_chosen { BETWEEN } else { FAINT })?,
                None => text(f, BARS, y(row), "", it.excluded.as_deref().unwrap_or_default())?,
            }
        }
        Ok(())
    }
}

/// All words are the program's own, so none needs escaping.
fn text(f: &mut Formatter<'_>, x: f64, y: f64, class: &str, words: impl Display) -> fmt::Result {
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" class="{class}">{words}</text>"#)
}

fn bar(f: &mut Formatter<'_>, x: f64, y: f64, [width, height]: [f64; 2], colour: &str) -> fmt::Result {
    writeln!(f, r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" rx="2" fill="{colour}"/>"#)
}
