//! A report that is open in Chromium, and what a reader can do with it.

use profiler_profile::snapshot::Snapshot;
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::profile_dir::ProfileDir;
use crate::synthetic;

pub const BOXES: &str = "#flame [role=treeitem]";
pub const SITES: &str = "#contexts .site button";

pub struct Page {
    browser: Browser,
    pub dir: ProfileDir,
}

impl Page {
    pub fn of(snapshots: &[(&str, &Snapshot)], command: &str) -> Self {
        let mut page = Self { browser: Browser::start().unwrap(), dir: ProfileDir::of(snapshots) };
        page.open(command, "");
        page
    }

    /// Writes the report anew, and loads it from scratch with this fragment in its URL.
    pub fn open(&mut self, command: &str, fragment: &str) {
        let file = self.dir.path(&format!("{}.html", fastrand::u64(..)));
        self.dir.text(&format!("{command} --format html -o {}", file.display()));
        self.browser.open(&file, fragment).unwrap();
    }

    /// The URL's fragment, with its `#`.
    pub fn link(&mut self) -> String {
        self.evaluate("location.hash").as_str().unwrap().to_owned()
    }

    /// Runs a script that changes the URL's fragment, and waits until the page has followed.
    pub fn go(&mut self, script: &str) {
        let listen = "addEventListener('hashchange', () => done(), {once: true})";
        self.evaluate(&format!("new Promise(done => {{ {listen}; {script} }})"));
    }

    pub fn call(&mut self, method: &str, params: Value) {
        self.browser.call(method, params).unwrap();
    }

    pub fn resize(&mut self, width: u32) {
        let size = json!({"width": width, "height": 740, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
        let drawn =
            format!("innerWidth === {width} ? requestAnimationFrame(done) : setTimeout(poll)");
        self.evaluate(&format!("new Promise(done => (function poll() {{ {drawn} }})())"));
    }

    /// Replaces the search's text, as pasting does.
    pub fn search(&mut self, text: &str) {
        self.evaluate("(it => (it.focus(), it.select()))(document.getElementById('search'))");
        self.call("Input.insertText", json!({"text": text}));
    }

    pub fn is_visible(&mut self, selector: &str) -> bool {
        self.about(selector, "", "it.checkVisibility()") == true
    }

    pub fn of_service() -> Self {
        Self::of(&[("service", &synthetic::service(41))], "report .")
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        self.browser.evaluate(script).unwrap()
    }

    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let script = format!(
            "[...document.querySelectorAll({})].map(it => it.textContent)",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// Evaluates `script` with `it` as the first element whose text starts so.
    pub fn about(&mut self, selector: &str, start: &str, script: &str) -> Value {
        let (selector, start) = (json!(selector), json!(start));
        let all = format!("[...document.querySelectorAll({selector})]");
        self.evaluate(&format!(
            "(it => {script})({all}.find(it => it.textContent.startsWith({start})))"
        ))
    }

    /// A box's width, in percent of the root's.
    pub fn width(&mut self, name: &str) -> Value {
        self.about(BOXES, name, "Math.round(100 * it.offsetWidth / it.parentNode.offsetWidth)")
    }

    pub fn click(&mut self, selector: &str, start: &str) {
        let place = "(it.scrollIntoView({block: 'center'}), it.getBoundingClientRect().toJSON())";
        let place = self.about(selector, start, place);
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap() + 4.0);
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub fn press(&mut self, keys: &[&str]) {
        for &key in keys {
            let (code, text) = match key {
                "Tab" => (9, ""),
                "Enter" => (13, "\r"),
                "Escape" => (27, ""),
                "End" => (35, ""),
                "Home" => (36, ""),
                "ArrowLeft" => (37, ""),
                "ArrowUp" => (38, ""),
                "ArrowRight" => (39, ""),
                " " => (32, " "),
                "ArrowDown" => (40, ""),
                letter => (0, letter),
            };
            for kind in ["keyDown", "keyUp"] {
                let event =
                    json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
                self.call("Input.dispatchKeyEvent", event);
            }
        }
    }

    /// Presses Tab until the focus is there.
    pub fn tab_to(&mut self, selector: &str) {
        let is_there = format!("document.activeElement.matches({})", json!(selector));
        let arrives = (0..40).any(|_| {
            self.press(&["Tab"]);
            self.evaluate(&is_there) == true
        });
        assert!(arrives, "Tab never reaches {selector}");
    }

    pub fn sites(&mut self) -> Vec<String> {
        self.texts(SITES).iter().map(|site| site.split(' ').next().unwrap().to_owned()).collect()
    }
}
