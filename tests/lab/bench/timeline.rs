//! The failover timeline, as an SVG drawn from the medians.

use std::fmt::Write;

use crate::failover::Failover;
use crate::figures::Sample;

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 20.0;
/// Room at the right for a bar's total.
const TOTAL: f64 = 60.0;
const LANE: f64 = 58.0;
const TOP: f64 = 44.0;

/// The stretches of a bar, in order, and their colours.
const PHASES: [(&str, &str); 4] = [
    ("Permit runs out; node resets", "#d55e00"),
    ("Guardians prove it, and taint", "#e69f00"),
    ("Old pod is deleted", "#a0a6ad"),
    ("Replacement starts", "#0072b2"),
];

pub fn draw(lanes: &[(&str, Vec<Failover>)]) -> String {
    let ends = |runs: &[Failover]| {
        let events: [fn(&Failover) -> f64; 4] = [
            |run| run.reset.unwrap_or(0.0),
            |run| run.reset.map_or(0.0, |_| run.taint),
            |it| it.created,
            |it| it.running,
        ];
        events.map(|event| Sample::of(runs, event).median())
    };
    let longest = lanes.iter().map(|(_, runs)| ends(runs)[3]).fold(0.0, f64::max);
    let x = |seconds: f64| MARGIN + seconds / longest * (WIDTH - 2.0 * MARGIN - TOTAL);
    let axis = TOP + LANE * lanes.len() as f64;

    let mut svg = Svg::default();
    svg.rect(0.0, 0.0, WIDTH, axis + 62.0, "#fff");
    svg.text(MARGIN, 26.0, r#"font-weight="bold" font-size="15""#, "From a node's cut until its pod runs elsewhere");
    for tick in (0..=longest as u32).step_by(5) {
        svg.rect(x(tick.into()), axis - 4.0, 1.0, 5.0, "#57606a");
        svg.text(x(tick.into()), axis + 16.0, r#"text-anchor="middle" font-size="11""#, &format!("{tick} s"));
    }
    svg.rect(MARGIN, axis, x(longest) - MARGIN, 1.0, "#57606a");
    for (lane, (name, runs)) in lanes.iter().enumerate() {
        let (top, ends) = (TOP + LANE * lane as f64, ends(runs));
        let [reset, taint, _, running] = ends;
        let times =
            if reset > 0.0 { format!(": reset at {reset:.1} s, tainted at {taint:.1} s") } else { String::new() };
        svg.text(MARGIN, top + 14.0, "", &format!("{name}{times}"));
        let mut start = 0.0;
        for (end, (_, colour)) in ends.into_iter().zip(PHASES) {
            svg.rect(x(start), top + 22.0, (x(end) - x(start)).max(0.0), 22.0, colour);
            start = end;
        }
        svg.text(x(running) + 8.0, top + 38.0, r#"font-weight="bold""#, &format!("{running:.1} s"));
    }
    for (nth, (phase, colour)) in PHASES.into_iter().enumerate() {
        let left = MARGIN + 225.0 * nth as f64;
        svg.rect(left, axis + 34.0, 12.0, 12.0, colour);
        svg.text(left + 18.0, axis + 45.0, "", phase);
    }
    let style = r##"font-family="sans-serif" font-size="13" fill="#1f2328""##;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {}\" {style}>\n{}</svg>\n",
        axis + 62.0,
        svg.0
    )
}

#[derive(Default)]
struct Svg(String);

impl Svg {
    fn rect(&mut self, x: f64, y: f64, width: f64, height: f64, fill: &str) {
        writeln!(self.0, r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{fill}"/>"#).unwrap();
    }

    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        writeln!(self.0, r#"<text x="{x:.1}" y="{y}" {style}>{text}</text>"#).unwrap();
    }
}
