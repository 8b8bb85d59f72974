// Leads from a pasted error to its chapter. Sphinx's own search wants every word of a query on one page,
// which a whole error line never has. ERROR_INDEX and the rule come from sparsewise.course.error_index.

function findProblems(pasted) {
  const text = pasted.toLowerCase().trim().replace(/\s+/g, " ");
  const { problems, shortestPart } = ERROR_INDEX;
  const whole = problems.filter((problem) => new RegExp(problem.regex, "i").test(text));
  if (whole.length || text.length < shortestPart) return whole;
  return problems.filter((problem) => problem.lines.join(" ").toLowerCase().includes(text));
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function describe(problem) {
  const root = document.documentElement.dataset.content_root;
  const links = Object.entries(problem.chapters).map(([name, title]) =>
    element("p", {}, element("a", { href: `${root}notebooks/${name}.html` }, title)),
  );
  const advice = problem.advice.split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));
  return element("div", { className: "error-match" }, ...links, element("p", {}, ...advice));
}

document.addEventListener("DOMContentLoaded", () => {
  const matches = element("div", { className: "error-matches", ariaLive: "polite" });
  const results = document.getElementById("search-results");
  if (results) {
    matches.append(...findProblems(new URLSearchParams(location.search).get("q") ?? "").map(describe));
    results.before(matches);
  }

  const introduction = document.querySelector("#index-of-errors > p, #if-you-came-with-an-error > p");
  if (introduction) {
    const prompt = "Paste your error or traceback here";
    const box = element("textarea", { className: "error-box", placeholder: prompt, ariaLabel: prompt });
    box.addEventListener("input", () => {
      const found = findProblems(box.value).map(describe);
      matches.replaceChildren(...(found.length || !box.value ? found : ["No chapter shows that error."]));
    });
    introduction.after(box, matches);
  }
});
