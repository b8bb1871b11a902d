//! A checkpoint's Jinja chat template, run as the `transformers` library runs it.

use std::collections::HashSet;

use minijinja::{
    Environment, Error, ErrorKind,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde_json::{Map, Value};

use super::python_json::Style;

const NAME: &str = "chat";
/// Steps that one prompt may take: a thousand for each of a hundred thousand messages.
const FUEL: u64 = 100_000_000;
const WIDEST_INDENT: usize = 16;
const SPECIAL_TOKENS: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

pub struct Template {
    jinja: Environment<'static>,
    source: String,
    variables: HashSet<String>,
}

impl Template {
    /// A template in a file of its own comes before the one in `tokenizer_config.json`.
    pub fn find(own_file: Option<String>, config: &Value) -> Result<Option<Self>, Error> {
        let listed = config["chat_template"].as_array().into_iter().flatten();
        let named =
            listed.filter(|entry| entry["name"] == "default").map(|entry| &entry["template"]);
        let configured = named.chain([&config["chat_template"]]).find_map(Value::as_str);
        let Some(source) = own_file.or(configured.map(String::from)) else { return Ok(None) };

        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", to_json);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        jinja.add_function("strftime_now", |format: &str| {
            let now = jiff::Timestamp::now();
            jiff::fmt::strtime::format(format, now).map_err(invalid)
        });
        for name in SPECIAL_TOKENS {
            if let Some(token) = Self::special_token(&config[name]) {
                jinja.add_global(name, token.to_owned());
            }
        }
        jinja.add_template_owned(NAME, source.clone())?;
        let variables = jinja.get_template(NAME)?.undeclared_variables(false);
        Ok(Some(Self { jinja, source, variables }))
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.source.contains(text)
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// `tokenizer_config.json` gives a token as its text, or as an object that has it.
    pub fn special_token(entry: &Value) -> Option<&str> {
        entry.as_str().or(entry["content"].as_str())
    }

    pub fn render(&self, variables: &Map<String, Value>) -> Result<String, Error> {
        self.jinja.get_template(NAME)?.render(Serde(variables))
    }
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
        Template::find(None, &config)?.unwrap().render(variables.as_object().unwrap())
    }

    #[test]
    fn templates_get_pythons_methods_whitespace_and_json() {
        let source = "{{ bos_token }}\n  {% for m in ms %}\n{{ m.text.strip() }}{{ m | tojson }}\n{% endfor %}";
        let text = render(source, json!({"ms": [{"text": " <{{ a }}> ", "a": 1}]})).unwrap();
        assert_eq!(text, "<s>\n<{{ a }}>{\"text\": \" <{{ a }}> \", \"a\": 1}\n");
    }

    #[test]
    fn a_templates_own_complaint_is_passed_on() {
        let error = render("{{ raise_exception('roles must alternate') }}", json!({})).unwrap_err();
        assert_eq!(error.detail(), Some("roles must alternate"));
    }
}
