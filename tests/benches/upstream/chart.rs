//! The samples as an SVG: a panel of bars for each table, with the quartiles as whiskers.

use support::measure::{Samples, rounded};

use crate::contender::{FLOOR, OURS};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 460;
const LINE: usize = 22;
const LABEL_WIDTH: usize = 190;
const MAX_BAR: f64 = 200.0;

pub fn svg(panels: &[Samples]) -> String {
    let (mut body, mut top) = (String::new(), LINE);
    for row in panels.chunks(COLUMNS) {
        for (column, samples) in row.iter().enumerate() {
            body += &format!(
                "<g transform='translate({} {top})'>\n{}</g>\n",
                12 + column * PANEL_WIDTH,
                panel(samples)
            );
        }
        top += LINE
            * (2 + row
                .iter()
                .map(|samples| samples.quartiles().count())
                .max()
                .unwrap());
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {} {}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}\
         <text x='12' y='{top}' fill='#555'>Bars are medians, and whiskers span the quartiles.</text>\n</svg>\n",
        COLUMNS * PANEL_WIDTH,
        top + LINE / 2
    )
}

fn panel(samples: &Samples) -> String {
    let scale = MAX_BAR
        / samples
            .quartiles()
            .map(|(.., [_, _, high])| high)
            .fold(f64::MIN_POSITIVE, f64::max);
    let bar = |(position, (name, _, quartiles)): (usize, (&str, usize, [f64; 3]))| {
        let [low, median, high] = quartiles.map(|value| value * scale);
        let colours = [(OURS, "#2a78d6"), (FLOOR, "#a5a5a5")];
        let colour = colours
            .iter()
            .find(|(who, _)| name.starts_with(who))
            .map_or("#eb8a34", |(_, colour)| colour);
        format!(
            "<g transform='translate({LABEL_WIDTH} {})'><text x='-8' text-anchor='end'>{name}</text>\
             <rect y='-12' width='{median:.1}' height='16' fill='{colour}'/>\
             <path d='M{low:.1} -4H{high:.1}' stroke='black' stroke-width='2'/>\
             <text x='{:.1}'>{}</text></g>\n",
            LINE * (position + 1),
            high + 6.0,
            rounded(quartiles[1])
        )
    };
    let bars: String = samples.quartiles().enumerate().map(bar).collect();
    format!(
        "<text font-size='13' font-weight='bold'>{}</text>\n{bars}",
        samples.title
    )
}
