//! Patterns for the names of topics, matched and replaced as in Java.

use regex::Regex;

/// One step of Connect's RegexRouter.
#[derive(Clone, Debug)]
pub struct Rewrite {
    pattern: Regex,
    whole: Regex,
    replacement: String,
}

/// A pattern that must match all of a text, as Java's `matches` asks.
pub fn whole_match(pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$"))).map_err(|error| error.to_string())
}

impl Rewrite {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (pattern, replacement) =
            text.rsplit_once("=>").ok_or_else(|| format!("write `{text}` as \"PATTERN => REPLACEMENT\""))?;
        let whole = whole_match(pattern.trim())?;
        let pattern = Regex::new(pattern.trim()).map_err(|error| error.to_string())?;
        let replacement = from_java(replacement.trim(), pattern.captures_len())?;
        Ok(Self { pattern, whole, replacement })
    }
}

/// Java ends a group's number at the last digit that still names a group, so `$1_x` is group 1 and then `_x`.
fn from_java(replacement: &str, groups: usize) -> Result<String, String> {
    let digit = |character: &char| character.to_digit(10).map(|digit| digit as usize);
    let (mut converted, mut rest) = (String::new(), replacement.chars().peekable());
    while let Some(character) = rest.next() {
        match character {
            '\\' if rest.next_if_eq(&'$').is_some() => converted.push_str("$$"),
            '\\' => converted.extend(rest.next()),
            '$' if rest.peek() != Some(&'{') => {
                let first = rest.next().as_ref().and_then(digit).filter(|group| *group < groups);
                let mut group = first.ok_or_else(|| format!("`{replacement}` names a group that the pattern lacks"))?;
                while let Some(next) = rest.peek().and_then(digit).filter(|next| group * 10 + next < groups) {
                    group = group * 10 + next;
                    rest.next();
                }
                converted.push_str(&format!("${{{group}}}"));
            }
            other => converted.push(other),
        }
    }
    Ok(converted)
}

pub fn rewritten(rewrites: &[Rewrite], topic: &str) -> String {
    rewrites.iter().fold(topic.to_owned(), |topic, step| {
        if step.whole.is_match(&topic) {
            step.pattern.replace(&topic, step.replacement.as_str()).into_owned()
        } else {
            topic
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewrites_topics_as_java_does() {
        let rewrite = |step: &str, topic: &str| rewritten(&[Rewrite::parse(step).unwrap()], topic);
        assert_eq!(rewrite(r"shop\.(\w+)\.(\w+) => $1_lake.$20", "shop.public.orders"), "public_lake.orders0");
        assert_eq!(rewrite(r"(?<all>.*) => lake.${all}\$", "orders"), "lake.orders$");
        assert_eq!(rewrite("shop => x", "shop.orders"), "shop.orders");
        assert!(Rewrite::parse("(a) => $2").is_err());
    }
}
