//! A shell's braces: `{a,b}`, `{0..3}`, `{08..12..2}` and `{a..d}`, nested and side by side.

/// Each URL takes a thread and a socket.
const MAX_EXPANSIONS: usize = 1024;

pub(crate) fn expand(text: &str) -> Result<Vec<String>, String> {
    let (mut expanded, mut todo) = (Vec::new(), vec![text.to_owned()]);
    while let Some(text) = todo.pop() {
        match first_group(&text)? {
            None => expanded.push(text),
            Some((before, choices, after)) => {
                todo.extend(choices.iter().rev().map(|choice| format!("{before}{choice}{after}")));
            }
        }
        if expanded.len() + todo.len() > MAX_EXPANSIONS {
            return Err(format!("its braces make over {MAX_EXPANSIONS} URLs"));
        }
    }
    Ok(expanded)
}

/// The text before a pair of braces, what they stand for, and the text after them.
type Group<'a> = (&'a str, Vec<String>, &'a str);

fn first_group(text: &str) -> Result<Option<Group<'_>>, String> {
    let unbalanced = || "its braces are not balanced".to_owned();
    let Some(open) = text.find(['{', '}']) else { return Ok(None) };
    let (mut depth, mut start, mut choices) = (0usize, open + 1, Vec::new());
    for (at, mark) in text.match_indices(['{', ',', '}']).skip_while(|&(at, _)| at < open) {
        match (mark, depth) {
            ("{", _) => depth += 1,
            (",", 1) => {
                choices.push(text[start..at].to_owned());
                start = at + 1;
            }
            ("}", 1) => {
                let last = &text[start..at];
                if choices.is_empty() {
                    choices =
                        range(last).ok_or_else(|| format!("{{{last}}} is neither a list nor a range"))?;
                } else {
                    choices.push(last.to_owned());
                }
                return Ok(Some((&text[..open], choices, &text[at + 1..])));
            }
            ("}", _) => depth = depth.checked_sub(1).ok_or_else(unbalanced)?,
            _ => {}
        }
    }
    Err(unbalanced())
}

fn range(text: &str) -> Option<Vec<String>> {
    let (first, last, step) = match text.split("..").collect::<Vec<_>>()[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.trim_start_matches('-').parse::<u32>().ok()?.max(1)),
        _ => return None,
    };
    let count = |from: u32, to: u32| {
        let steps = (0..=from.abs_diff(to) / step).take(MAX_EXPANSIONS + 1);
        steps.map(move |index| if from <= to { from + index * step } else { from - index * step })
    };
    if let (Ok(from), Ok(to)) = (first.parse(), last.parse()) {
        let is_padded = [first, last].iter().any(|end| end.len() > 1 && end.starts_with('0'));
        let width = if is_padded { first.len().max(last.len()) } else { 0 };
        return Some(count(from, to).map(|number| format!("{number:0width$}")).collect());
    }
    let letter = |end: &str| end.parse::<char>().ok().filter(char::is_ascii_alphabetic).map(u32::from);
    count(letter(first)?, letter(last)?).map(|code| char::from_u32(code).map(String::from)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_as_in_a_shell() {
        for (text, expected) in [
            ("a,b", "a,b"),
            ("788{0..3}", "7880 7881 7882 7883"),
            ("{a,b}:{2..1}", "a:2 a:1 b:2 b:1"),
            ("n{08..12..2}", "n08 n10 n12"),
            ("{x{1,2},,y}z", "x1z x2z z yz"),
            ("{c..a}", "c b a"),
        ] {
            assert_eq!(expand(text).unwrap().join(" "), expected);
        }
        for text in
            ["{", "}{", "{a,b", "{a,b}}", "{}", "{port}", "{1..}", "{0..4000000000}", "{0..99}{0..99}"]
        {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
