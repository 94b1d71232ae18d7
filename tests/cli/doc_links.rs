//! Every link among the docs leads somewhere, and so does every page that the code names.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The project's text files at or beneath `path`, with their contents.
fn texts(path: &Path) -> Vec<(PathBuf, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| texts(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).map(|text| (path.to_owned(), text)).into_iter().collect(),
    }
}

/// The lines of a page that are outside its code blocks.
fn prose(markdown: &str) -> impl Iterator<Item = &str> {
    markdown.split("```").step_by(2).flat_map(str::lines)
}

/// The anchors that GitHub gives a page's headings. It numbers those that repeat.
fn anchors(markdown: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    for heading in prose(markdown).filter(|line| line.starts_with('#')) {
        let mut plain = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        plain.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let numbered = (1..).map(|number| format!("{plain}-{number}"));
        let unused = [plain.clone()].into_iter().chain(numbered).find(|anchor| !anchors.contains(anchor));
        anchors.extend(unused);
    }
    anchors
}

/// The relative links of a page.
fn links(markdown: &str) -> Vec<&str> {
    let targets = prose(markdown).flat_map(|line| line.split("](").skip(1));
    targets.filter_map(|rest| Some(rest.split_once(')')?.0)).filter(|link| !link.contains("://")).collect()
}

/// The pages under `docs` that a text names, with any anchor, as paths from the project's root.
fn mentions(text: &str) -> Vec<&str> {
    let words = text.split(|letter: char| !letter.is_alphanumeric() && !"/.#-_".contains(letter));
    let paths = words.filter_map(|word| Some(word[word.find("docs/")?..].trim_end_matches('.')));
    paths.filter(|path| path.contains(".md")).collect()
}

/// Whether `link`, which stands in the file `source`, leads to a file and to a heading in it.
fn resolves(source: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { source.to_owned() } else { source.parent().unwrap().join(file) };
    let has_anchor = |page: String| anchors(&page).iter().any(|it| it == anchor);
    target.exists() && (anchor.is_empty() || fs::read_to_string(target).is_ok_and(has_anchor))
}

#[test]
fn every_link_resolves() {
    let (root, mut checked, mut broken) = (Path::new(ROOT), 0, Vec::new());
    let readme = root.join("README.md");
    let parts = "README.md Cargo.toml .ci cli docs packaging store systemd testdata/README.md tests";
    for (path, text) in parts.split(' ').flat_map(|part| texts(&root.join(part))) {
        let is_page = path.extension().is_some_and(|extension| extension == "md");
        let (source, found) = if is_page { (&path, links(&text)) } else { (&readme, mentions(&text)) };
        checked += found.len();
        let dead = found.into_iter().filter(|link| !resolves(source, link));
        broken.extend(dead.map(|link| format!("{}: {link}", path.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(checked >= 100, "only {checked} links were found");
}

#[test]
fn a_missing_page_or_heading_is_noticed() {
    let readme = Path::new(ROOT).join("README.md");
    assert!(resolves(&readme, "#limits") && resolves(&readme, "docs/commands.md#exit-status"));
    assert!(!resolves(&readme, "#no-such-heading") && !resolves(&readme, "missing.md"));
    assert_eq!(anchors("# A `b`'s c\n```sh\n# no\n```\n## A bs c\n"), ["a-bs-c", "a-bs-c-1"]);
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = fs::read_to_string(Path::new(ROOT).join("README.md")).unwrap();
    for (page, _) in texts(&Path::new(ROOT).join("docs")) {
        let page = page.strip_prefix(ROOT).unwrap().to_str().unwrap();
        assert!(links(&readme).contains(&page), "the README has no link to {page}");
    }
}
