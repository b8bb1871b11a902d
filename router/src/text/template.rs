//! A checkpoint's Jinja chat template, run as the `transformers` library runs it.

use std::{collections::HashSet, io};

use minijinja::{
    Environment, Error, ErrorKind,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use regex::Regex;
use serde_json::{Map, Value};

use super::python_json::Style;

const DEFAULT: &str = "default";
/// A checkpoint may have a template of this name for requests with tools.
const TOOL_USE: &str = "tool_use";
/// Steps that one prompt may take: a thousand for each of a hundred thousand messages.
const FUEL: u64 = 100_000_000;
const LARGEST_PROMPT_BYTES: usize = 64 << 20;
const WIDEST_INDENT: usize = 16;
const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token"];

pub struct Template {
    jinja: Environment<'static>,
    sources: Vec<String>,
    variables: HashSet<String>,
}

/// Takes a prompt, for as long as it is small enough and still wanted.
struct Output<F> {
    bytes: Vec<u8>,
    goes_on: F,
}

impl Template {
    /// `own_files` has the default template and the one for tools, if they have files of their own.
    /// Those come before the templates in `config`, which is `tokenizer_config.json`.
    pub fn find(own_files: [Option<String>; 2], config: &Value) -> Result<Option<Self>, Error> {
        let configured = |name: &str| {
            let listed = config["chat_template"].as_array().into_iter().flatten();
            let named =
                listed.filter(|entry| entry["name"] == name).map(|entry| &entry["template"]);
            let only = (name == DEFAULT).then_some(&config["chat_template"]);
            named.chain(only).find_map(Value::as_str).map(String::from)
        };
        let [default, tool_use] = match own_files {
            [None, _] => [DEFAULT, TOOL_USE].map(configured),
            own => own,
        };
        let Some(default) = default else { return Ok(None) };

        let mut template =
            Self { jinja: environment(config)?, sources: Vec::new(), variables: HashSet::new() };
        template.add(DEFAULT, &default)?;
        tool_use.map(|source| template.add(TOOL_USE, &source)).transpose()?;
        Ok(Some(template))
    }

    fn add(&mut self, name: &'static str, source: &str) -> Result<(), Error> {
        // `{% generation %}` marks the assistant's text for training, and changes no prompt.
        let generation =
            Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").map_err(invalid)?;
        self.jinja.add_template_owned(
            name,
            generation.replace_all(source, "${1}${2}with${3}").into_owned(),
        )?;
        self.variables.extend(self.jinja.get_template(name)?.undeclared_variables(false));
        self.sources.push(source.into());
        Ok(())
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(String::as_str)
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.sources().any(|source| source.contains(text))
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// `tokenizer_config.json` gives a token as its text, or as an object that has it.
    pub fn special_token(entry: &Value) -> Option<&str> {
        entry.as_str().or(entry["content"].as_str())
    }

    /// Fails as soon as `goes_on` is false.
    pub fn render(
        &self,
        variables: &Map<String, Value>,
        goes_on: impl Fn() -> bool,
    ) -> Result<String, Error> {
        let has_tools = variables.get("tools").is_some_and(Value::is_array);
        let for_tools = self.jinja.get_template(TOOL_USE).ok().filter(|_| has_tools);
        let mut output = Output { bytes: Vec::new(), goes_on };
        let template = for_tools.map_or_else(|| self.jinja.get_template(DEFAULT), Ok)?;
        template.render_captured_to(Serde(variables), &mut output)?;
        String::from_utf8(output.bytes).map_err(invalid)
    }
}

impl<F: Fn() -> bool> io::Write for Output<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() > LARGEST_PROMPT_BYTES || !(self.goes_on)() {
            return Err(io::Error::other(format!(
                "the prompt is over {LARGEST_PROMPT_BYTES} bytes"
            )));
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn environment(config: &Value) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", to_json);
    // As in Python, none is neither of these, and strings and mappings are both.
    let has_items = |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok();
    jinja.add_test("iterable", has_items);
    jinja.add_test("sequence", has_items);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(invalid)
    });
    for name in SPECIAL_TOKENS {
        if let Some(token) = Template::special_token(&config[name]) {
            jinja.add_global(name, token.to_owned());
        }
    }
    Ok(jinja)
}

fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let separators: Option<Vec<String>> = options.get("separators")?;
    let style = Style {
        indent: options.get::<Option<usize>>("indent")?.map(|width| width.min(WIDEST_INDENT)),
        separators: separators.and_then(|pair| <[String; 2]>::try_from(pair).ok()).map(Into::into),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    Ok(style.dumps(&serde_json::to_value(value).map_err(invalid)?))
}

fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str, variables: Value) -> Result<String, Error> {
        let config = json!({"chat_template": source, "bos_token": {"content": "<s>"}});
        Template::find([None, None], &config)?
            .unwrap()
            .render(variables.as_object().unwrap(), || true)
    }

    #[test]
    fn templates_get_pythons_methods_whitespace_and_json() {
        let source = "{{ bos_token }}\n  {% for m in ms %}\n{{ m.text.strip() }}{{ m | tojson }}\n{% endfor %}";
        let text = render(source, json!({"ms": [{"text": " <{{ a }}> ", "a": 1}]})).unwrap();
        assert_eq!(text, "<s>\n<{{ a }}>{\"text\": \" <{{ a }}> \", \"a\": 1}\n");
    }

    #[test]
    fn generation_blocks_are_rendered_as_their_bodies() {
        let source = "a {%- generation -%} b{% endgeneration %}\nc";
        assert_eq!(render(source, json!({})).unwrap(), "abc");
    }

    #[test]
    fn the_template_named_tool_use_serves_requests_with_tools() {
        let named = ["default", "tool_use"].map(|name| json!({"name": name, "template": name}));
        let template =
            Template::find([None, None], &json!({"chat_template": named})).unwrap().unwrap();
        for (tools, wanted) in [(json!(null), "default"), (json!([{}]), "tool_use")] {
            let variables = Map::from_iter([("tools".into(), tools)]);
            assert_eq!(template.render(&variables, || true).unwrap(), wanted);
            assert!(template.render(&variables, || false).is_err());
        }
    }

    #[test]
    fn a_templates_own_complaint_is_passed_on() {
        let error = render("{{ raise_exception('roles must alternate') }}", json!({})).unwrap_err();
        assert_eq!(error.detail(), Some("roles must alternate"));
    }
}
