//! Finds the table functions and the time travel in a statement, and puts plain names in their place. Pure.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, Ident, ObjectName, SetExpr, SetOperator, SetQuantifier, TableAlias,
    TableFactor, VisitMut, VisitorMut,
};

use crate::error::{Error, Result};

/// DataFusion's own table functions.
const BUILT_IN: [&str; 3] = ["generate_series", "range", "unnest"];

/// A table function, or a table's name with `AS OF`.
pub struct Call {
    /// What the statement calls it now.
    pub placeholder: String,
    /// With its parts joined by dots, and in lower case where they are not quoted.
    pub name: String,
    /// Each with its name, if it has one.
    pub arguments: Vec<(Option<String>, Expr)>,
}

fn normalized(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

fn argument(given: FunctionArg) -> Option<(Option<String>, Expr)> {
    match given {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Some((None, value)),
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. }
        | FunctionArg::ExprNamed { name: Expr::Identifier(name), arg: FunctionArgExpr::Expr(value), .. } => {
            Some((Some(normalized(&name)), value))
        }
        _ => None,
    }
}

/// DataFusion takes these, and then gets the numbers of duplicates wrong.
fn counts_duplicates(body: &SetExpr) -> bool {
    let SetExpr::SetOperation { op, set_quantifier, left, right } = body else { return false };
    (*op != SetOperator::Union && *set_quantifier == SetQuantifier::All)
        || counts_duplicates(left)
        || counts_duplicates(right)
}

struct Finder(Vec<Call>);

impl VisitorMut for Finder {
    type Break = Error;

    /// DataFusion would take `FROM t` alone as a query of no columns.
    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        if select.projection.is_empty() {
            select.projection.push(ast::SelectItem::Wildcard(Default::default()));
            select.flavor = ast::SelectFlavor::Standard;
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        match counts_duplicates(&query.body) {
            true => {
                ControlFlow::Break(Error::bad_setting("EXCEPT ALL and INTERSECT ALL are not supported; leave ALL out"))
            }
            false => ControlFlow::Continue(()),
        }
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        let TableFactor::Table { name, alias, args, .. } = factor else { return ControlFlow::Continue(()) };
        let parts: Vec<Ident> = name.0.iter().filter_map(|part| part.as_ident().cloned()).collect();
        let called = parts.iter().map(normalized).collect::<Vec<_>>().join(".");
        let Some(given) = args.take_if(|_| !BUILT_IN.contains(&called.as_str())) else {
            return ControlFlow::Continue(());
        };
        let Some(arguments) = given.args.into_iter().map(argument).collect() else {
            return ControlFlow::Break(Error::bad_setting(format!("{called} takes only values as its arguments")));
        };
        let placeholder = format!("{called} #{}", self.0.len() + 1);
        *name = ObjectName::from(vec![Ident::with_quote('"', &placeholder)]);
        let own_name = |name: &Ident| TableAlias { explicit: true, name: name.clone(), columns: Vec::new(), at: None };
        *alias = alias.take().or(parts.last().map(own_name));
        self.0.push(Call { placeholder, name: called, arguments });
        ControlFlow::Continue(())
    }
}

pub fn take_calls(statement: &mut ast::Statement) -> Result<Vec<Call>> {
    let mut finder = Finder(Vec::new());
    statement.visit(&mut finder).break_value().map_or(Ok(finder.0), Err)
}
