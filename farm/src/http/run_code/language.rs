//! How the code of each language is saved, compiled and run.

pub struct Language {
    pub name: &'static str,
    pub file: &'static str,
    /// Empty if there is nothing to compile.
    pub compile: &'static [&'static str],
    pub run: &'static [&'static str],
    /// The program that the image must have.
    pub needs: &'static str,
}

const fn script(
    name: &'static str,
    file: &'static str,
    run: &'static [&'static str],
    needs: &'static str,
) -> Language {
    Language { name, file, compile: &[], run, needs }
}

const LANGUAGES: [Language; 11] = [
    script("python", "main.py", &["python3", "main.py"], "python3"),
    script("pytest", "test_main.py", &["pytest", "test_main.py"], "pytest"),
    script("bash", "main.sh", &["bash", "main.sh"], "bash"),
    script("nodejs", "main.js", &["node", "main.js"], "node"),
    script("perl", "main.pl", &["perl", "main.pl"], "perl"),
    script("ruby", "main.rb", &["ruby", "main.rb"], "ruby"),
    script("php", "main.php", &["php", "main.php"], "php"),
    script("lua", "main.lua", &["lua", "main.lua"], "lua"),
    Language {
        name: "cpp",
        file: "main.cpp",
        compile: &["g++", "-std=c++17", "-O2", "-pthread", "-o", "main", "main.cpp"],
        run: &["./main"],
        needs: "g++",
    },
    Language {
        name: "rust",
        file: "main.rs",
        compile: &["rustc", "--edition=2021", "-O", "-o", "main", "main.rs"],
        run: &["./main"],
        needs: "rustc",
    },
    Language {
        name: "go",
        file: "main.go",
        compile: &["go", "build", "-o", "main", "main.go"],
        run: &["./main"],
        needs: "go",
    },
];

pub fn named(name: &str) -> Result<&'static Language, String> {
    LANGUAGES.iter().find(|language| language.name == name).ok_or_else(|| {
        let known = LANGUAGES.iter().map(|language| language.name).collect::<Vec<_>>();
        format!("language: {name:.100} is not one of {}", known.join(", "))
    })
}
