// Starts the page.

function drawComparison() {
  drawTime();
  drawSettings();
  drawCurves();
}

document.title = `${runs.map((run) => run.name).join(", ")} · fastrl report`;
fill(document.querySelector("footer"), `Written by fastrl ${report.version}`);
$("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
$("all-settings").onchange = drawSettings;
drawSummary(drawComparison);
setUpCurves();
setUpEpisodes();
drawComparison();
