//! What identifies a context in both builds: its calls in the program's own code, leaf first.

use serde_json::Value;

pub type Stack = Vec<Call>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: String,
    line: u64,
    column: u64,
}

impl Call {
    /// Reads a JSON frame with the given member names. Unknown parts are empty or 0.
    pub fn from_json(frame: &Value, [function, line, column]: [&str; 3]) -> Self {
        let function = frame[function].as_str().unwrap_or_default().to_owned();
        let line = frame[line].as_u64().unwrap_or(0);
        // Merged calls have no line. LLVM's symbolizer may still give them a column.
        let column = frame[column].as_u64().filter(|_| line != 0).unwrap_or(0);
        Self { function, line, column }
    }

    pub fn label(&self) -> String {
        format!("{}:{}", self.function, self.line)
    }
}
