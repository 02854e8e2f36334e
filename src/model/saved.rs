//! Text files as people really save them.

use std::borrow::Cow;

pub const BYTE_ORDER_MARK: char = '\u{feff}';

/// The error is the cause in words, and its line.
pub fn decode(content: &[u8]) -> Result<&str, (&'static str, usize)> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, ..] | [_, 0, ..] = content {
        return Err(("the file is UTF-16 text", 1));
    }
    str::from_utf8(content).map_err(|error| {
        let breaks = content.iter().take(error.valid_up_to()).filter(|byte| **byte == b'\n');
        ("the file is not UTF-8 text", breaks.count() + 1)
    })
}

/// Without a byte order mark, and with any system's line ends as `\n`.
pub fn plain(text: &str) -> Cow<'_, str> {
    match text.trim_start_matches(BYTE_ORDER_MARK) {
        text if text.contains('\r') => text.replace("\r\n", "\n").replace('\r', "\n").into(),
        text => text.into(),
    }
}

/// What a line that does not parse has brought along from a web page or a chat, and an eye misses.
pub fn oddity(text: &str, line_number: usize) -> Option<&'static str> {
    let line = text.lines().nth(line_number.checked_sub(1)?)?.trim_ascii_start();
    let is_hidden = |c: char| {
        (c.is_whitespace() && !c.is_ascii()) || matches!(c, '\0' | '\u{200b}' | BYTE_ORDER_MARK)
    };
    match line {
        _ if line.starts_with("```") => Some("the line is a Markdown fence"),
        _ if line.starts_with("//") || line.starts_with("/*") => {
            Some("the line is a comment of another language")
        }
        _ if line.contains(is_hidden) => {
            Some("the line has a no-break space or another invisible character")
        }
        _ if line.contains(['“', '”', '„', '‘', '’']) => {
            Some("the line has typographic quotes")
        }
        _ => None,
    }
}
