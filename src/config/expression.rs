//! A SQL expression as the user wrote it, and the columns that it reads.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{Expr, Query, Visit, Visitor};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::parser::Parser;
use datafusion_sql::sqlparser::tokenizer::Token;

/// Planning and evaluation recurse, so these limits keep them within a thread's stack.
const MAX_BYTES: usize = 16 << 10;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub struct Expression {
    pub tree: Expr,
    pub columns: BTreeSet<String>,
    /// In lower case.
    pub functions: BTreeSet<String>,
}

#[derive(Default)]
struct Names {
    depth: usize,
    columns: BTreeSet<String>,
    functions: BTreeSet<String>,
}

impl Visitor for Names {
    type Break = String;

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<String> {
        ControlFlow::Break("it has a subquery, and may read only its own row".into())
    }

    fn pre_visit_expr(&mut self, expression: &Expr) -> ControlFlow<String> {
        self.depth += 1;
        match expression {
            _ if self.depth > MAX_DEPTH => {
                return ControlFlow::Break(format!("it is nested deeper than the limit of {MAX_DEPTH} levels"));
            }
            Expr::Identifier(name) => _ = self.columns.insert(name.value.clone()),
            Expr::CompoundIdentifier(path) => self.columns.extend(path.first().map(|name| name.value.clone())),
            Expr::Function(function) => _ = self.functions.insert(function.name.to_string().to_lowercase()),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<String> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is longer than the limit of {} KiB", MAX_BYTES >> 10));
        }
        let invalid = |error| format!("it is not a SQL expression ({error})");
        let parser = Parser::new(&GenericDialect).with_recursion_limit(MAX_DEPTH + 1);
        let mut parser = parser.try_with_sql(text).map_err(invalid)?;
        let tree = parser.parse_expr().map_err(invalid)?;
        parser.expect_token(&Token::EOF).map_err(invalid)?;
        let mut names = Names::default();
        match tree.visit(&mut names) {
            ControlFlow::Break(problem) => Err(problem),
            ControlFlow::Continue(()) => Ok(Self { tree, columns: names.columns, functions: names.functions }),
        }
    }
}

/// The same for all spacings and cases of keywords. Tables store a hash of it.
impl fmt::Display for Expression {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tree.fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_names_the_columns_that_it_reads() {
        let parsed =
            Expression::parse(r#"Upper(Name)='x'  and "order date" is not null or address.city in ('a')"#).unwrap();
        assert_eq!(Vec::from_iter(&parsed.columns), ["Name", "address", "order date"]);
        assert_eq!(Vec::from_iter(&parsed.functions), ["upper"]);
        assert_eq!(parsed.to_string(), r#"Upper(Name) = 'x' AND "order date" IS NOT NULL OR address.city IN ('a')"#);
    }

    #[test]
    fn anything_but_one_small_expression_is_refused() {
        let (long_sum, deep) = (["1"; 8000].join("+"), format!("{}1{}", "(".repeat(4000), ")".repeat(4000)));
        for text in ["", "a =", "a = 1; drop table t", "a b", "a in (select 1)", &long_sum, &deep, &"a".repeat(20_000)]
        {
            let text = text.to_owned();
            let parse =
                std::thread::Builder::new().stack_size(8 << 20).spawn(move || Expression::parse(&text).is_err());
            assert!(parse.unwrap().join().unwrap());
        }
    }
}
