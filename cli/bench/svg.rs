//! Draws bars and lines as SVG.
//!
//! An image cannot know what page it is on, so there is no background, and every colour
//! is a mid-tone that stands out from both white and near black.

use std::fmt::{Display, Write};

use cenote_store::format_size;

const INK: &str = "#747e89";
const ACCENT: &str = "#2f81f7";
const WHISKER: &str = "#d9730d";

const WIDTH: f64 = 800.0;
const MARGIN: f64 = 12.0;
/// The room for the title and the legend.
const HEADER: f64 = 56.0;
const ROW: f64 = 24.0;
const BAR: f64 = 16.0;
/// Wide enough for the average character of any likely font.
const CHARACTER: f64 = 7.5;
/// Where the longest bar ends, and the right edges of the two columns of figures.
const BARS_END: f64 = 610.0;
const VALUES_END: f64 = 718.0;
const RATIOS_END: f64 = WIDTH - MARGIN;

const END: &str = r#" text-anchor="end""#;
const MIDDLE: &str = r#" text-anchor="middle""#;
const BOLD: &str = r#" font-weight="bold""#;
const DASHED: &str = r#" stroke-dasharray="4 3""#;
const FAINT: &str = r#" opacity="0.3""#;

#[derive(Clone, Copy)]
pub enum Unit {
    BytesPerSecond,
    OperationsPerSecond,
    Bytes,
    Seconds,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::BytesPerSecond => format!("{} MB/s", number(value / 1e6)),
            Self::OperationsPerSecond => format!("{} op/s", number(value)),
            Self::Bytes => format_size(value as u64),
            Self::Seconds if value < 1.0 => format!("{} ms", number(value * 1e3)),
            Self::Seconds => format!("{} s", number(value)),
        }
    }
}

/// At least three figures, with the thousands marked.
fn number(value: f64) -> String {
    match value.round() as u64 {
        0..10 => format!("{value:.2}"),
        10..100 => format!("{value:.1}"),
        whole => thousands(whole),
    }
}

fn thousands(whole: u64) -> String {
    if whole < 1000 { whole.to_string() } else { format!("{},{:03}", thousands(whole / 1000), whole % 1000) }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Baseline,
    /// Measured against the baseline above it, or else the one below.
    Compared,
    /// There for context.
    Aside,
    Alone,
}

pub struct Bar {
    pub label: String,
    pub role: Role,
    pub unit: Unit,
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

pub struct Group {
    pub heading: String,
    /// Groups that agree in this are drawn to one scale.
    pub scale: String,
    pub bars: Vec<Bar>,
}

impl Group {
    fn baseline_of(&self, index: usize) -> Option<&Bar> {
        let (above, below) = self.bars.split_at(index + 1);
        above.iter().rev().chain(below).find(|bar| bar.role == Role::Baseline && bar.value > 0.0)
    }
}

pub struct Point {
    pub seconds: f64,
    pub rate: f64,
    pub phase: String,
}

fn escape(text: &str) -> String {
    crate::text::escape(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

struct Canvas<'a> {
    title: &'a str,
    body: String,
}

impl<'a> Canvas<'a> {
    fn new(title: &'a str, legend: &str) -> Self {
        let mut canvas = Self { title, body: String::new() };
        canvas.text(MARGIN, 24.0, r#" font-size="17" font-weight="bold""#, title);
        canvas.text(MARGIN, 44.0, "", legend);
        canvas
    }

    fn push(&mut self, element: impl Display) {
        writeln!(self.body, "{element}").expect("a string takes any write");
    }

    fn text(&mut self, x: f64, y: f64, attributes: &str, text: &str) {
        self.push(format_args!(r#"<text x="{x:.1}" y="{y:.1}"{attributes}>{}</text>"#, escape(text)));
    }

    fn rectangle(&mut self, [x, y, width, height]: [f64; 4], colour: &str, opacity: f64) {
        let place = format!(r#"x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}""#);
        self.push(format_args!(r#"<rect {place} rx="2" fill="{colour}" opacity="{opacity}"/>"#));
    }

    fn stroke(&mut self, path: &str, colour: &str, attributes: &str) {
        self.push(format_args!(r#"<path d="{path}" fill="none" stroke="{colour}"{attributes}/>"#));
    }

    fn finish(self, height: f64) -> String {
        let size = format!(r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#);
        let font = format!(r#"font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}""#);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} {font} role=\"img\">\n<title>{}</title>\n{}</svg>\n",
            escape(self.title),
            self.body
        )
    }
}

/// Horizontal bars from zero.
pub fn bars(title: &str, legend: &str, groups: &[Group]) -> String {
    let longest_label =
        groups.iter().flat_map(|group| &group.bars).map(|bar| bar.label.chars().count()).max().unwrap_or(0);
    let left = (3.0 * MARGIN + longest_label as f64 * CHARACTER).min(BARS_END / 2.0);
    let (mut canvas, mut y) = (Canvas::new(title, legend), HEADER);
    for group in groups {
        y += ROW / 3.0;
        if !group.heading.is_empty() {
            canvas.text(MARGIN, y + BAR, BOLD, &group.heading);
            y += ROW;
        }
        let peers = groups.iter().filter(|peer| peer.scale == group.scale).flat_map(|peer| &peer.bars);
        let most = peers.map(|peer| peer.high).fold(f64::MIN_POSITIVE, f64::max);
        let x = |value: f64| left + value / most * (BARS_END - left);
        for (index, bar) in group.bars.iter().enumerate() {
            let (middle, text_y) = (y + ROW / 2.0, y + ROW / 2.0 + 4.5);
            let (colour, opacity) = match bar.role {
                Role::Compared | Role::Alone => (ACCENT, 1.0),
                Role::Baseline => (INK, 0.85),
                Role::Aside => (INK, 0.35),
            };
            canvas.text(2.0 * MARGIN, text_y, "", &bar.label);
            canvas.rectangle(
                [left, middle - BAR / 2.0, (x(bar.value) - left).max(1.0), BAR],
                colour,
                opacity,
            );
            canvas.text(VALUES_END, text_y, END, &bar.unit.show(bar.value));
            if let (Role::Baseline | Role::Compared, Some(baseline)) = (bar.role, group.baseline_of(index)) {
                canvas.stroke(&format!("M{:.1} {y:.1}v{ROW}", x(baseline.value)), INK, DASHED);
                if bar.role == Role::Baseline {
                    canvas.text(RATIOS_END, text_y, END, "baseline");
                } else {
                    let ratio = format!("{:.2}×", bar.value / baseline.value);
                    canvas.text(RATIOS_END, text_y, &format!(r#"{END}{BOLD} fill="{ACCENT}""#), &ratio);
                }
            }
            if bar.low < bar.high {
                let path = format!("M{:.1} {:.1}v8m0 -4H{:.1}m0 -4v8", x(bar.low), middle - 4.0, x(bar.high));
                canvas.stroke(&path, WHISKER, r#" stroke-width="1.5""#);
            }
            y += ROW;
        }
    }
    canvas.finish(y + MARGIN)
}

/// A round step that reaches `most` in five steps or fewer.
fn tick_step(most: f64) -> u64 {
    let mut steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    steps.find(|&step| 5.0 * step as f64 >= most).unwrap_or(u64::MAX)
}

/// A rate over time, in steps: each holds until the next, so that a stall shows at its full length.
/// Every second phase is shaded, and the mean of the first is the baseline.
pub fn line(title: &str, legend: &str, points: &[Point]) -> String {
    let (left, right, top, bottom) = (84.0, WIDTH - 2.0 * MARGIN, HEADER + 1.5 * ROW, 330.0);
    let most = points.iter().map(|point| point.rate).fold(1.0, f64::max);
    // The last interval is taken to be as long as the first.
    let end =
        (points.last().into_iter().chain(points.get(1)).map(|point| point.seconds).sum::<f64>()).max(1.0);
    let (rate_step, time_step) = (tick_step(most), tick_step(end / 2.0));
    let ceiling = (most as u64 + 1).next_multiple_of(rate_step);
    let x = |seconds: f64| left + seconds / end * (right - left);
    let y = |rate: f64| bottom - rate / ceiling as f64 * (bottom - top);

    let mut canvas = Canvas::new(title, legend);
    for rate in (0..=ceiling).step_by(rate_step as usize) {
        canvas.stroke(&format!("M{left} {:.1}H{right}", y(rate as f64)), INK, FAINT);
        canvas.text(left - 8.0, y(rate as f64) + 4.5, END, &thousands(rate));
    }
    for seconds in (0..=end as u64).step_by(time_step as usize) {
        canvas.text(x(seconds as f64), bottom + 20.0, MIDDLE, &format!("{seconds} s"));
    }
    let phases: Vec<_> = points.chunk_by(|a, b| a.phase == b.phase).collect();
    for (index, phase) in phases.iter().enumerate() {
        let from = x(phase[0].seconds);
        let to = phases.get(index + 1).map_or(right, |next| x(next[0].seconds));
        // The outer names keep to the edges, clear of the one between them.
        let (at, anchor) = match index {
            0 => (left, ""),
            _ if index + 1 == phases.len() => (right, END),
            _ => (from.midpoint(to), MIDDLE),
        };
        canvas.text(at, top - 8.0, &format!("{anchor}{BOLD}"), &phase[0].phase);
        if index == 0 {
            let mean = phase.iter().map(|point| point.rate).sum::<f64>() / phase.len() as f64;
            canvas.stroke(&format!("M{left} {:.1}H{right}", y(mean)), INK, DASHED);
        } else if index % 2 == 1 {
            canvas.rectangle([from, top, to - from, bottom - top], ACCENT, 0.12);
        }
    }
    let steps = points.iter().map(|point| format!("H{:.1}V{:.1}", x(point.seconds), y(point.rate)));
    let start = y(points.first().map_or(0.0, |point| point.rate));
    let path = format!("M{left} {start:.1}{}H{right}", steps.collect::<String>());
    canvas.stroke(&path, ACCENT, r#" stroke-width="2.5" stroke-linejoin="round""#);
    canvas.finish(bottom + 20.0 + MARGIN)
}
