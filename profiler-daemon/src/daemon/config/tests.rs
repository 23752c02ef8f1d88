use super::*;
use crate::daemon::store::MergeUser;

const SHIPPED: &str = include_str!("../../../../systemd/memprofd.toml");

fn config(text: &str) -> String {
    format!("{:?}", resolve(Layer::default(), file::parse(text).unwrap()).unwrap())
}

fn error(text: &str) -> String {
    file::parse(text).unwrap_err().to_string()
}

#[test]
fn the_shipped_file_shows_the_true_defaults() {
    let uncommented: Vec<_> = SHIPPED
        .lines()
        .map(|line| {
            line.strip_prefix("#")
                .filter(|rest| rest.starts_with(char::is_alphabetic))
                .unwrap_or(line)
        })
        .collect();
    assert_ne!(uncommented.join("\n").trim(), SHIPPED.trim());
    assert_eq!(config(&uncommented.join("\n")), config(""));
    assert_eq!(config(SHIPPED), config(""));
}

#[test]
fn a_file_as_people_save_and_type_it_equals_a_clean_one() {
    let clean = "interval = \"90s\"\nbudget = \"1%\"\nsample = \"512KiB\"\n[select]\nuid = [33]\n";
    let typed = "version = '1'\ninterval=90\nbudget = '1 %' # of wall time\nsample = \"512k\"\n\n[select]\n\tuid = \"33\"";
    assert_ne!(config(clean), config(""));
    for text in [typed, &clean.replace('\n', "\r\n"), &format!("\u{feff}{clean}")] {
        assert_eq!(config(text), config(clean), "{text:?}");
    }
}

#[test]
fn an_error_names_its_line_and_its_cause() {
    assert_eq!(
        error("\nintervall = 5"),
        "line 2: unknown key \"intervall\"; the nearest is \"interval\""
    );
    assert_eq!(
        error("[select]\n\nexec = []"),
        "line 3: unknown key \"exec\"; the nearest is \"exe\""
    );
    for (text, words) in [
        ("\n\nbudget = 1", ["line 3", "percent sign"]),
        ("[exclude]\ncomm = ['(']", ["line 2", "bad value"]),
        ("pprof = true\ninterval = 90s", ["line 2", "quoted"]),
        ("\nbudget\u{a0}= '1%'", ["line 2", r"budget\u{a0}="]),
        ("\nmerge_users = ['first', 'no one']", ["line 2", "\"no one\": there is no such user"]),
        ("version = '2'", ["version 2", "upgrade"]),
        ("version = 2\nnew_key = 1", ["version 2", "upgrade"]),
    ] {
        assert!(words.iter().all(|word| error(text).contains(word)), "{}", error(text));
    }
}

#[test]
fn a_user_is_given_by_name_or_uid() {
    assert_eq!(config("merge_users = ['root', 'first']"), config("merge_users = ['first', 0]"));
    assert_ne!(config("merge_users = 'root'"), config(""));
    let flags = Layer { merge_users: vec![MergeUser::All], ..Layer::default() };
    let users = resolve(flags, file::parse("merge_users = 7").unwrap()).unwrap().merge_users;
    assert_eq!(users, MergeUsers::new(&[MergeUser::All]));
}

#[test]
fn a_flag_wins_over_the_file() {
    let flags = Layer { budget: Some("3%".parse().unwrap()), ..Layer::default() };
    let config = resolve(flags, file::parse("budget = '2%'\ninterval = '5s'").unwrap()).unwrap();
    assert_eq!((config.policy.budget, config.interval), (Some(0.03), Duration::from_secs(5)));
}

#[test]
fn labels_are_a_list_or_a_table_with_dotted_keys() {
    let list = config("label = ['a.b=c', 'd=1', 'e=true']");
    assert_ne!(list, config(""));
    assert_eq!(config("[label]\na.b = 'c'\n'd' = 1\ne = true"), list);
    assert!(error("label = { version = 1.10 }").contains("quoted"));
    assert!(error("label = [{ name = 'a', value = 'b' }]").contains("KEY=VALUE"));
    for text in
        ["[label]\notlp_headers = 'a=b'", "[label]\nbudget = 1", "[otlp_headers]\npprof = true"]
    {
        assert!(error(text).contains("move it above"), "{text}");
    }
}

#[test]
fn no_error_quotes_a_line_that_may_hold_a_secret() {
    for text in [
        "otlp_headers = ['a=hunter2'",
        "[otlp_headers]\nAuthorization = Bearer hunter2",
        "otlp_headers = [\n  a=hunter2,\n]",
        "otlp_header = 'a=hunter2'",
        "OTEL_EXPORTER_OTLP_HEADERS=a=hunter2",
        "otlp_endpoint = https://u:hunter2@a",
    ] {
        assert!(
            error(text).contains("line ") && !error(text).contains("hunter2"),
            "{}",
            error(text)
        );
    }
    assert!(!config("otlp_endpoint = 'http://a'\notlp_headers = 'a=hunter2'").contains("hunter2"));
}
