//! One TOML file, laid over the settings so far. Every error carries its line.

use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, Invalid};
use super::{Matcher, Rule, Settings, Sizing, value};

type Result<T> = std::result::Result<T, ConfigError>;

/// The three places where a key can stand, and the keys of each.
struct Scope {
    place: &'static str,
    keys: &'static [&'static str],
}

const TOP: Scope = Scope {
    place: "at the top of the file, above the first [[gpu]]",
    keys: &[
        "shares",
        "share_memory",
        "advertise",
        "placement",
        "monitor",
        "force",
        "adopt_links",
        "signal_plugins",
        "nvidia_config_label",
        "node_labels",
        "node_name",
        "kubelet_root",
        "metrics_listen",
        "gpu",
    ],
};
const RULE: Scope = Scope {
    place: "in a [[gpu]] rule",
    keys: &["match", "shares", "share_memory", "advertise", "resource", "placement", "ignore"],
};
const MATCH: Scope = Scope {
    place: "in a rule's `match = { ... }`",
    keys: &["vendor", "model", "pci", "uuid", "integrated"],
};

pub fn merge(settings: &mut Settings, path: &Path, content: &[u8]) -> Result<()> {
    let file = File::new(path, content)?;
    let table = DeTable::parse(file.text).map_err(|error| {
        let problem = format!("not valid TOML: {}", error.message());
        let fix = "write each key once, as `key = value`, with text in double quotes";
        Invalid::new(problem, fix).at(file.origin(error.span().unwrap_or_default()))
    })?;
    let mut sizing = None;
    for field in file.fields(table.get_ref()) {
        match field.key {
            "shares" | "share_memory" => field.set_sizing(&mut sizing)?,
            "advertise" => settings.advertise = field.parse(value::advertise)?,
            "placement" => settings.placement = field.parse(value::placement)?,
            "monitor" => settings.monitor = field.boolean()?,
            "force" => settings.force = field.boolean()?,
            "signal_plugins" => settings.signal_plugins = field.boolean()?,
            "nvidia_config_label" => settings.nvidia_config_label = field.boolean()?,
            "adopt_links" => settings.adopt_links = field.boolean()?,
            "node_labels" => settings.node_labels = field.boolean()?,
            "node_name" => settings.node_name = Some(field.parse(value::node_name)?),
            "kubelet_root" => settings.kubelet_root = Some(field.parse(value::kubelet_root)?),
            "metrics_listen" => settings.metrics_listen = field.parse(value::metrics_listen)?,
            "gpu" => settings.rules.extend(rules(&field)?),
            _ => return Err(field.unknown(&TOP)),
        }
    }
    if let Some(sizing) = sizing {
        settings.sizing = sizing;
    }
    Ok(())
}

fn rules(list: &Field) -> Result<Vec<Rule>> {
    let misshapen = || list.wrong_type("a list of rules", "start each rule with a line [[gpu]]");
    let mut rules = Vec::new();
    for item in list.value.as_array().ok_or_else(misshapen)?.iter() {
        let mut rule = Rule { origin: list.file.origin(item.span()), ..Rule::default() };
        for field in list.file.fields(item.get_ref().as_table().ok_or_else(misshapen)?) {
            match field.key {
                "match" => rule.matcher = matcher(&field)?,
                "shares" | "share_memory" => field.set_sizing(&mut rule.sizing)?,
                "advertise" => rule.advertise = Some(field.parse(value::advertise)?),
                "resource" => rule.resource = Some(field.parse(value::resource)?),
                "placement" => rule.placement = Some(field.parse(value::placement)?),
                "ignore" => rule.ignore = Some(field.boolean()?),
                _ => return Err(field.unknown(&RULE)),
            }
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn matcher(table: &Field) -> Result<Matcher> {
    let misshapen = || table.wrong_type("a table", "write it as `match = { vendor = \"amd\" }`");
    let mut matcher = Matcher::default();
    for field in table.file.fields(table.value.as_table().ok_or_else(misshapen)?) {
        match field.key {
            "vendor" => matcher.vendor = Some(field.parse(value::vendor)?),
            "model" => matcher.model = Some(field.parse(value::model)?),
            "pci" => matcher.pci = Some(field.parse(value::pci)?),
            "uuid" => matcher.uuid = Some(field.parse(value::uuid)?),
            "integrated" => matcher.integrated = Some(field.boolean()?),
            _ => return Err(field.unknown(&MATCH)),
        }
    }
    Ok(matcher)
}

struct File<'a> {
    path: &'a Path,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl<'a> File<'a> {
    fn new(path: &'a Path, content: &'a [u8]) -> Result<Self> {
        let not_utf8 = |problem, line: usize| {
            Invalid::new(problem, "save it as UTF-8").at(format!("{}:{line}", path.display()))
        };
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, ..] | [_, 0, ..] = content {
            return Err(not_utf8("the file is UTF-16 text", 1));
        }
        let text = str::from_utf8(content).map_err(|error| {
            let breaks = content.iter().take(error.valid_up_to()).filter(|byte| **byte == b'\n');
            not_utf8("the file is not UTF-8 text", breaks.count() + 1)
        })?;
        let text = text.trim_start_matches('\u{feff}');
        Ok(Self { path, text, line_ends: text.match_indices('\n').map(|(at, _)| at).collect() })
    }

    fn origin(&self, span: Range<usize>) -> String {
        let line = self.line_ends.partition_point(|end| *end < span.start) + 1;
        format!("{}:{line}", self.path.display())
    }

    fn fields(&'a self, table: &'a DeTable<'a>) -> impl Iterator<Item = Field<'a>> {
        table.iter().map(|(key, value): (_, &Spanned<DeValue>)| Field {
            file: self,
            origin: self.origin(key.span()),
            key: key.get_ref(),
            value: value.get_ref(),
        })
    }
}

/// One `key = value`.
struct Field<'a> {
    file: &'a File<'a>,
    origin: String,
    key: &'a str,
    value: &'a DeValue<'a>,
}

impl Field<'_> {
    /// Hands a string or a number to `parse` as text, so quotes around a count do no harm.
    fn parse<T>(&self, parse: fn(&str) -> std::result::Result<T, Invalid>) -> Result<T> {
        let text = match self.value {
            DeValue::String(text) => text.trim().to_owned(),
            DeValue::Integer(number) if self.key.starts_with("share") => {
                let value = i64::from_str_radix(number.as_str(), number.radix());
                value.map_or_else(|_| number.to_string(), |value| value.to_string())
            }
            _ if self.key == "shares" => {
                return Err(self.wrong_type("a whole number", "write it as `shares = 4`"));
            }
            _ => return Err(self.wrong_type("text", "give one value, in double quotes")),
        };
        parse(&text).map_err(|invalid| invalid.at(&self.origin))
    }

    fn boolean(&self) -> Result<bool> {
        let fix = format!("write `{} = true` or `{0} = false`, without quotes", self.key);
        self.value.as_bool().ok_or_else(|| self.wrong_type("true or false", &fix))
    }

    fn set_sizing(&self, sizing: &mut Option<Sizing>) -> Result<()> {
        if sizing.is_some() {
            let problem = "`shares` and `share_memory` both set the count";
            return Err(Invalid::new(problem, "keep one of the two").at(&self.origin));
        }
        let parse = if self.key == "shares" { value::shares } else { value::share_memory };
        *sizing = Some(Sizing { count: self.parse(parse)?, origin: self.origin.clone() });
        Ok(())
    }

    fn wrong_type(&self, expected: &str, fix: &str) -> ConfigError {
        let found = self.value.type_str();
        let article = if found.starts_with(['a', 'i']) { "an" } else { "a" };
        let problem = format!("`{}` must be {expected}, not {article} {found}", self.key);
        Invalid::new(problem, fix).at(&self.origin)
    }

    fn unknown(&self, scope: &Scope) -> ConfigError {
        let key: String = self.key.chars().take(64).collect();
        let fix = match [TOP, RULE, MATCH].iter().find(|home| home.keys.contains(&self.key)) {
            Some(home) => format!("it belongs {}", home.place),
            None => {
                let distance = |known: &&&str| strsim::osa_distance(&key.to_lowercase(), known);
                let nearest = scope.keys.iter().min_by_key(distance).unwrap_or(&"");
                format!("did you mean `{nearest}`? The keys here are {}", scope.keys.join(", "))
            }
        };
        Invalid::new(format!("unknown key `{key}`"), fix).at(&self.origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings> {
        let mut settings = Settings::default();
        merge(&mut settings, Path::new("c.toml"), text.as_bytes()).map(|()| settings)
    }

    #[test]
    fn the_shipped_file_states_the_defaults() {
        let mut settings = parse(include_str!("../../config/config.toml")).unwrap();
        settings.sizing.origin = Settings::default().sizing.origin;
        assert_eq!(settings, Settings::default());
    }

    #[test]
    fn the_shipped_files_examples_work_once_uncommented() {
        let text = include_str!("../../config/config.toml");
        let (_, rules) = text.split_once("#[[gpu]]").unwrap();
        let rules = format!("[[gpu]]{}", rules.replace("\n# ", "\n## ").replace("\n#", "\n"));
        assert_eq!(parse(&rules).unwrap().rules.len(), 3);
    }

    #[test]
    fn the_shipped_file_and_the_manual_name_every_key() {
        for key in [TOP, RULE, MATCH].iter().flat_map(|scope| scope.keys) {
            assert!(include_str!("../../config/config.toml").contains(key), "{key}");
            assert!(include_str!("../../docs/configuration.md").contains(key), "{key}");
        }
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        let clean = parse("shares = 16\n[[gpu]]\nmatch = { vendor = \"nvidia\" }\n");
        let saved = "\u{feff}shares = \"16\"\r\n[[gpu]]\r\nmatch = { vendor = \"NVIDIA\" }\r\n";
        assert_eq!(parse(saved).unwrap(), clean.unwrap());
    }

    #[test]
    fn deep_nesting_is_an_error_and_not_a_crash() {
        assert!(parse(&format!("shares = {}", "[".repeat(200_000))).is_err());
        assert!(parse(&format!("{}b = 1", "a.".repeat(200_000))).is_err());
    }
}
