// Choosing an episode.

const KINDS = {
  all: () => true,
  cut: (episode) => episode.cut && !episode.error,
  lost: (episode) => episode.error,
  branched: isBranched,
};
const browsable = runs.filter((run) => run.episodes.length);
const browsed = () => browsable[$("episode-run").value];
const stepsOf = (run) => unique(run.episodes.map((episode) => episode.step));
let chosen = null;

const showChosen = () => drawTranscript(browsed(), chosen, document.querySelector("#shade :checked").value);

function listEpisodes() {
  const run = browsed();
  const [step, kind, order, search] = ["step", "kind", "order", "search"].map((name) => $(`episode-${name}`).value);
  const mentions = (episode) =>
    [textOf(run, episode.parts), episode.error, ...episode.facts.flat()].join(" ").toLowerCase().includes(search.toLowerCase());
  const listed = run.episodes.filter(
    (episode) => (!step || episode.step === Number(step)) && KINDS[kind](episode) && (!search || mentions(episode)),
  );
  if (Number(order)) listed.sort((a, b) => (a.reward === null) - (b.reward === null) || order * (a.reward - b.reward));
  const [worst, best] = extent(run.episodes.flatMap((episode) => episode.reward ?? []));
  const rows = listed.map((episode) => {
    const rank = best > worst && episode.reward !== null ? (2 * (episode.reward - worst)) / (best - worst) - 1 : 0;
    const score = styled(el("b.score", figure(episode.reward)), { background: tint(rank > 0 ? "up" : "down", Math.abs(rank) / 2.5) });
    const actions = actionsOf(episode);
    const said = (textOf(run, actions, false).trim() || textOf(run, actions) || episode.error || "").slice(0, 120);
    const where = el("small", `step ${episode.step} · group ${episode.group ?? "–"}`, badges(episode));
    const row = el("button", score, el("span.said", said), where);
    row.onclick = () => {
      rows.forEach((other) => (other.ariaCurrent = other === row));
      chosen = episode;
      showChosen();
      $("transcript").scrollTop = 0;
    };
    return row;
  });
  fill($("episode-list"), rows).scrollTop = 0;
  chosen = null;
  rows.length ? rows[0].onclick() : showChosen();
}

function browseRun(near = Infinity) {
  const run = browsed();
  const steps = stepsOf(run);
  fill($("episode-step"), new Option("All steps", ""), steps.map((step) => new Option(`Step ${step}`, step)));
  $("episode-step").value = steps[nearest(steps, Math.min(near, steps.at(-1)))];
  const logged = count(run.episodesLogged, "episode");
  fill(
    $("sample-note"),
    run.episodes.length === run.episodesLogged
      ? `All ${logged}`
      : `${figure(run.episodes.length)} of ${logged}: the best, the worst and the first of evenly spaced steps, and the first that were lost`,
  );
  const hasAdvantages = run.episodes.flatMap(actionsOf).some((part) => part.advantages !== null);
  const [logprobs, advantages] = $("shade").querySelectorAll("input");
  advantages.disabled = !hasAdvantages;
  advantages.parentNode.title = hasAdvantages ? "" : "This run did not log advantages";
  if (advantages.checked && !hasAdvantages) logprobs.checked = true;
  listEpisodes();
}

function browseStep(step) {
  if (!browsable.length) return;
  browseRun(step);
  $("episodes").scrollIntoView();
}

function setUpEpisodes() {
  if (!browsable.length) {
    $("browser").hidden = true;
    return fill($("sample-note"), runs.some((run) => run.episodesLogged) ? "None are included" : "None were logged");
  }
  fill($("episode-run"), browsable.map((run, index) => new Option(run.name, index)));
  $("episode-run").onchange = () => browseRun(Number($("episode-step").value) || Infinity);
  $("episode-step").onchange = $("episode-order").onchange = $("episode-search").oninput = listEpisodes;
  $("episode-kind").onchange = (event) => {
    if (event.target.value !== "all") $("episode-step").value = ""; // these are rare, so look everywhere
    listEpisodes();
  };
  $("shade").onchange = showChosen;
  $("transcript").onpointermove = describeToken;
  $("transcript").onpointerleave = hideTip;
  $("episode-list").onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (next?.parentNode !== event.currentTarget) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  browseRun();
}
