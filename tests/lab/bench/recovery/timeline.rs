//! The timeline of a recovery, as an SVG.

use std::fmt::Write;

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 20.0;
/// Room at the right for a bar's total.
const TOTAL: f64 = 60.0;
const LANE: f64 = 58.0;
const TOP: f64 = 44.0;

/// The stretches of a bar, in order, and their colours.
const PHASES: [(&str, &str); 4] = [
    ("Guardians prove it down", "#e69f00"),
    ("The pod is replaced", "#a0a6ad"),
    ("All programs start again", "#0072b2"),
    ("The next step", "#009e73"),
];

/// Each lane has a name, and the seconds at which its [`PHASES`] end.
pub fn draw(title: &str, lanes: &[(&str, [f64; 4])]) -> String {
    let longest = lanes.iter().map(|(_, ends)| ends[3]).fold(0.0, f64::max);
    let x = |seconds: f64| MARGIN + seconds / longest * (WIDTH - 2.0 * MARGIN - TOTAL);
    let axis = TOP + LANE * lanes.len() as f64;

    let mut svg = Svg::default();
    svg.rect(0.0, 0.0, WIDTH, axis + 62.0, "#fff");
    svg.text(MARGIN, 26.0, r#"font-weight="bold" font-size="15""#, title);
    for tick in (0..=longest as u32).step_by(5) {
        svg.rect(x(tick.into()), axis - 4.0, 1.0, 5.0, "#57606a");
        svg.text(x(tick.into()), axis + 16.0, r#"text-anchor="middle" font-size="11""#, &format!("{tick} s"));
    }
    svg.rect(MARGIN, axis, x(longest) - MARGIN, 1.0, "#57606a");
    for (lane, &(name, ends)) in lanes.iter().enumerate() {
        let top = TOP + LANE * lane as f64;
        svg.text(MARGIN, top + 14.0, "", name);
        let mut start = 0.0;
        for (end, (_, colour)) in ends.into_iter().zip(PHASES) {
            svg.rect(x(start), top + 22.0, (x(end) - x(start)).max(0.0), 22.0, colour);
            start = end;
        }
        svg.text(x(start) + 8.0, top + 38.0, r#"font-weight="bold""#, &format!("{start:.1} s"));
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
