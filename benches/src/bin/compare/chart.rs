//! One bar for each workload: our speed as a multiple of the fastest peer's.

use std::path::Path;

use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::race::Headline;

const AHEAD: RGBColor = RGBColor(31, 119, 180);
const BEHIND: RGBColor = RGBColor(214, 110, 40);

pub fn draw(path: &Path, headlines: &[Headline]) -> anyhow::Result<()> {
    let rows = headlines.len() as f64;
    let widest = headlines
        .iter()
        .map(|headline| headline.ratio)
        .fold(1.0, f64::max);
    let page = SVGBackend::new(path, (1000, 80 + 26 * headlines.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(
            "Speed as a multiple of the fastest peer's",
            ("sans-serif", 20),
        )
        .margin(10)
        .margin_left(310)
        .margin_right(130)
        .x_label_area_size(24)
        .build_cartesian_2d(0.0..widest * 1.5, rows..0.0)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .disable_y_axis()
        .draw()?;
    for (
        row,
        Headline {
            workload,
            peer,
            ratio,
        },
    ) in (0..).map(f64::from).zip(headlines)
    {
        let colour = if *ratio >= 1.0 { AHEAD } else { BEHIND };
        let bar = Rectangle::new([(0.0, row + 0.15), (*ratio, row + 0.85)], colour.filled());
        chart.draw_series([bar])?;
        let label = |text: &str, x: f64, nudge, side| {
            let (x, y) = chart.backend_coord(&(x, row + 0.5));
            let style = TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center));
            page.draw_text(text, &style, (x + nudge, y))
        };
        label(workload, 0.0, -8, HPos::Right)?;
        label(
            &format!("{ratio:.2}× {peer}"),
            ratio.max(1.0),
            8,
            HPos::Left,
        )?;
    }
    chart.draw_series(LineSeries::new([(1.0, 0.0), (1.0, rows)], BLACK))?;
    Ok(page.present()?)
}
