//! Draws the runs: a column for each server, and a row for each figure.

use std::{path::Path, slice};

use plotters::{coord::Shift, prelude::*};

use crate::{
    Comparison,
    simulation::{CAPACITIES, Figures, Limit, PHASE_SECONDS, UNLOADED_LATENCY, best_throughput},
};

const SECONDS: f64 = (PHASE_SECONDS * CAPACITIES.len()) as f64;

struct Row {
    title: &'static str,
    top: f64,
    value: fn(Figures) -> f64,
    /// What the server can do at a capacity.
    ideal: fn(usize) -> f64,
}

const ROWS: [Row; 3] = [
    Row {
        title: "limit",
        top: 200.0,
        value: |figures| figures.mean_limit,
        ideal: |capacity| capacity as f64,
    },
    Row {
        title: "served a second",
        top: 1100.0,
        value: |figures| figures.served_per_second,
        ideal: best_throughput,
    },
    Row {
        title: "p95 latency, ms",
        top: 800.0,
        value: |figures| figures.p95.as_secs_f64() * 1e3,
        // Times are even from 0.5 to 1.5 times the mean, so that is the p95 of an idle server.
        ideal: |_| 1.45 * UNLOADED_LATENCY.as_secs_f64() * 1e3,
    },
];

pub fn draw(path: &Path, comparisons: &[Comparison]) -> anyhow::Result<()> {
    let picture = SVGBackend::new(path, (1000, 720)).into_drawing_area();
    picture.fill(&WHITE)?;
    let columns = picture.split_evenly((1, comparisons.len()));
    for (column, comparison) in columns.iter().zip(comparisons) {
        let column = column.titled(comparison.title, ("sans-serif", 22))?;
        let panels = column.split_evenly((ROWS.len(), 1));
        for (index, (panel, row)) in panels.iter().zip(&ROWS).enumerate() {
            draw_panel(panel, row, comparison, index == 1)?;
        }
    }
    Ok(picture.present()?)
}

fn draw_panel(
    panel: &DrawingArea<SVGBackend, Shift>,
    row: &Row,
    comparison: &Comparison,
    has_legend: bool,
) -> anyhow::Result<()> {
    let mut chart = ChartBuilder::on(panel)
        .margin(12)
        .x_label_area_size(34)
        .y_label_area_size(54)
        .build_cartesian_2d(0.0..SECONDS, 0.0..row.top)?;
    let whole = |value: &f64| format!("{value:.0}");
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(("sans-serif", 15))
        .x_desc("seconds")
        .x_labels(7)
        .x_label_formatter(&whole)
        .y_desc(row.title)
        .y_labels(6)
        .y_label_formatter(&whole)
        .draw()?;

    let mut draw_line = |name: String, style: ShapeStyle, points: Vec<(f64, f64)>| {
        chart
            .draw_series(LineSeries::new(points, style))
            .map(|line| {
                line.label(name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            })
    };
    let steps = CAPACITIES.iter().enumerate().flat_map(|(phase, &size)| {
        [phase, phase + 1].map(|edge| ((edge * PHASE_SECONDS) as f64, (row.ideal)(size)))
    });
    let pale = RGBColor(205, 205, 205).stroke_width(5);
    draw_line("server at its best".into(), pale, steps.collect())?;
    for (limit, run) in &comparison.runs {
        let colour = match limit {
            Limit::Fixed(50) => RGBColor(0, 158, 115),
            Limit::Fixed(_) => continue,
            Limit::Aimd => RGBColor(213, 94, 0),
            Limit::Gradient => RGBColor(0, 90, 181),
        };
        let points = run.iter().enumerate().map(|(at, second)| {
            let value = (row.value)(Figures::over(slice::from_ref(second)));
            (at as f64 + 0.5, value)
        });
        draw_line(
            crate::name(*limit),
            colour.stroke_width(2),
            points.collect(),
        )?;
    }

    if has_legend {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .draw()?;
    }
    Ok(())
}
