//! Splits text into statements and parses them. Pure.
//!
//! The parser knows no time travel after a table function, nor by a tag. So each `AS OF` clause is first made a named
//! argument: `t FOR VERSION AS OF 3` is parsed as `t(version => 3)`.

use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::error::{Error, Result};

pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// Each keyword or operator can deepen the plan, which is walked by recursion. Lists of values do not count.
const MAX_OPERATORS: usize = 2000;
const MAX_AS_OF_TOKENS: usize = 100;

pub enum Statement {
    ShowTables,
    /// The columns of this query.
    Describe(ast::Statement),
    /// A query, or `EXPLAIN` of one.
    Query(ast::Statement),
}

fn invalid(problem: impl std::fmt::Display) -> Error {
    Error::bad_setting(problem)
}

fn tokens_of(text: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = Tokenizer::new(&GenericDialect, text).tokenize_with_location().map_err(invalid)?;
    tokens.retain(|own| !matches!(own.token, Token::Whitespace(_)));
    Ok(tokens)
}

/// Whether the text is empty, or ends with a semicolon that is in no string or comment.
pub fn is_finished(text: &str) -> bool {
    tokens_of(text).is_ok_and(|tokens| tokens.last().is_none_or(|last| last.token == Token::SemiColon))
}

fn is_word(token: Option<&TokenWithSpan>, words: &[&str]) -> bool {
    matches!(token.map(|own| &own.token), Some(Token::Word(word))
        if word.quote_style.is_none() && words.iter().any(|own| word.value.eq_ignore_ascii_case(own)))
}

/// The name of the argument that a clause at the start of `tokens` stands for, and the clause's length up to its value.
fn as_of_clause(tokens: &[TokenWithSpan]) -> Option<(&'static str, usize)> {
    let first = usize::from(is_word(tokens.first(), &["FOR"]));
    let name = match tokens.get(first) {
        kind if is_word(kind, &["VERSION", "SYSTEM_VERSION"]) => "version",
        kind if is_word(kind, &["TIMESTAMP", "SYSTEM_TIME"]) => "time",
        _ => return None,
    };
    (is_word(tokens.get(first + 1), &["AS"]) && is_word(tokens.get(first + 2), &["OF"])).then_some((name, first + 3))
}

fn with_as_of_arguments(mut tokens: &[TokenWithSpan]) -> Result<Vec<TokenWithSpan>> {
    let mut done: Vec<TokenWithSpan> = Vec::new();
    while let Some(next) = tokens.first() {
        let Some((name, length)) = as_of_clause(tokens) else {
            done.push(next.clone());
            tokens = &tokens[1..];
            continue;
        };
        let rest = &tokens[length..];
        let mut parser = Parser::new(&GenericDialect)
            .with_tokens_with_locations(rest.iter().take(MAX_AS_OF_TOKENS).cloned().collect());
        parser.parse_expr().map_err(invalid)?;
        let (value, after) = rest.split_at(parser.index().min(rest.len()));
        let follows_call = done.pop_if(|last| last.token == Token::RParen).is_some();
        let opening =
            [if follows_call { Token::Comma } else { Token::LParen }, Token::make_word(name, Some('"')), Token::RArrow];
        done.extend(opening.map(|token| TokenWithSpan::new(token, next.span)));
        done.extend(value.iter().cloned().chain([TokenWithSpan::new(Token::RParen, next.span)]));
        tokens = after;
    }
    Ok(done)
}

fn check_size(tokens: &[TokenWithSpan]) -> Result<()> {
    let is_operator = |own: &&TokenWithSpan| match &own.token {
        Token::Word(word) => {
            ![Keyword::NoKeyword, Keyword::NULL, Keyword::TRUE, Keyword::FALSE].contains(&word.keyword)
        }
        Token::Number(..) | Token::SingleQuotedString(_) | Token::Comma | Token::LParen | Token::RParen => false,
        _ => true,
    };
    match tokens.iter().filter(is_operator).count() {
        ..=MAX_OPERATORS => Ok(()),
        _ => Err(invalid(format!("the statement has more than {MAX_OPERATORS} keywords and operators"))),
    }
}

fn query(tokens: &[TokenWithSpan]) -> Result<ast::Statement> {
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(with_as_of_arguments(tokens)?);
    let statement = parser.parse_statement().map_err(invalid)?;
    parser.expect_token(&Token::EOF).map_err(invalid)?;
    let explained = match &statement {
        ast::Statement::Explain { statement, .. } => statement,
        other => other,
    };
    match explained {
        ast::Statement::Query(_) => Ok(statement),
        _ => Err(invalid("`frazil sql` is read-only; it takes SELECT, EXPLAIN, DESCRIBE and SHOW TABLES")),
    }
}

fn statement(tokens: &[TokenWithSpan]) -> Result<Statement> {
    check_size(tokens)?;
    if tokens.len() == 2 && is_word(tokens.first(), &["SHOW"]) && is_word(tokens.get(1), &["TABLES"]) {
        return Ok(Statement::ShowTables);
    }
    if !is_word(tokens.first(), &["DESCRIBE", "DESC"]) {
        return query(tokens).map(Statement::Query);
    }
    let described = &tokens[1 + usize::from(is_word(tokens.get(1), &["TABLE"]))..];
    let opening = if is_word(described.first(), &["SELECT", "WITH", "VALUES"]) { "" } else { "SELECT * FROM" };
    query(&[&tokens_of(opening)?, described].concat()).map(Statement::Describe)
}

pub fn statements(text: &str) -> Result<Vec<Statement>> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(invalid("the SQL is longer than 1 MiB"));
    }
    tokens_of(text)?.split(|own| own.token == Token::SemiColon).filter(|own| !own.is_empty()).map(statement).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        match statements(text).unwrap().remove(0) {
            Statement::Query(query) | Statement::Describe(query) => query.to_string(),
            Statement::ShowTables => "tables".into(),
        }
    }

    #[test]
    fn time_travel_becomes_an_argument() {
        for (from, expected) in [
            ("a.b FOR VERSION AS OF 3 x", r#"a.b("version" => 3) x"#),
            ("a.b version as of 'tag' AS x", r#"a.b("version" => 'tag') AS x"#),
            ("f('p') FOR SYSTEM_TIME AS OF now() - 1, c", r#"f('p', "time" => now() - 1), c"#),
            ("a WHERE b = 'FOR VERSION AS OF 3'", "a WHERE b = 'FOR VERSION AS OF 3'"),
        ] {
            assert_eq!(parsed(&format!("SELECT 1 FROM {from}")), format!("SELECT 1 FROM {expected}"));
        }
    }

    #[test]
    fn only_a_semicolon_outside_strings_and_comments_ends_a_statement() {
        let texts = ["SELECT 1; -- done", "", "SELECT 1", "SELECT ';", "SELECT 1 -- ;"];
        assert_eq!(texts.map(is_finished), [true, true, false, false, false]);
    }
}
