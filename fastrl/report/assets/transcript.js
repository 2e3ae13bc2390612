// One episode, turn by turn.

const SURPRISE = 5; // nats: a token this unlikely has the deepest shade
const FOLDED = 400; // pieces: a longer observation starts folded

const actionsOf = (episode) => episode.parts.filter((part) => part.action);
const textOf = (run, parts, all = true) =>
  parts
    .map((part) => part.pieces.map((i) => run.pieces[i]).map(([text, , odd]) => (!odd ? text : all ? `${text} ` : "")))
    .map((texts) => texts.join(""))
    .join(" ");
const isBranched = (episode) => episode.parts.some((part) => part.branch);

function badges(episode) {
  return [
    episode.error ? el("span.badge.bad", "lost") : episode.cut && el("span.badge.warn", "cut off"),
    isBranched(episode) && el("span.badge", "branched"),
  ];
}

// A piece of several tokens has the sum of their log-probs and the mean of their advantages.
function measured(run, part) {
  let at = 0;
  return part.pieces.map((place) => {
    const [text, ids, odd] = run.pieces[place];
    const total = (values) => {
      const own = values.slice(at, at + ids.length);
      return own.length && !own.includes(null) ? sum(own) : null;
    };
    const piece = { text, ids, odd, logprob: total(part.logprobs ?? []), advantage: part.advantages ?? null };
    if (Array.isArray(piece.advantage)) {
      const all = total(part.advantages);
      piece.advantage = all && all / ids.length;
    }
    at += ids.length;
    return piece;
  });
}

const tint = (colour, depth) => `color-mix(in srgb, var(--${colour}) ${Math.round(62 * Math.min(1, depth))}%, transparent)`;

// Advantages are scaled to the largest of their step, so that its episodes can be compared.
function shading(run, episode, by) {
  if (by === "logprobs") {
    const colour = ({ logprob }) => tint("surprise", Math.sqrt(Math.max(0, -logprob) / SURPRISE));
    return { colour, key: ["log-prob 0", el("i.ramp.logprobs"), `−${SURPRISE}`] };
  }
  if (by === "none") return { colour: () => "transparent", key: [] };
  const peers = run.episodes.filter((other) => other.step === episode.step).flatMap(actionsOf);
  const largest = extent(peers.flatMap((part) => part.advantages).map(Math.abs))[1];
  if (!(largest > 0)) return { colour: () => "transparent", key: ["no advantage in this step"] };
  const colour = ({ advantage }) => tint(advantage > 0 ? "up" : "down", Math.abs(advantage) / largest);
  return { colour, key: [`advantage −${figure(largest)}`, el("i.ramp.advantages"), `+${figure(largest)}`] };
}

function tokens(run, part, colour) {
  const spans = measured(run, part).map((piece) => {
    const span = el(piece.odd ? "span.token.odd" : "span.token", piece.text.replaceAll("\n", part.action ? "↵\n" : "\n"));
    span.piece = piece;
    return part.action ? styled(span, { background: colour(piece) }) : span;
  });
  return el("div.tokens", spans);
}

function describeToken(event) {
  const piece = event.target.piece;
  if (!piece) return hideTip();
  showTip(event, JSON.stringify(piece.text), [
    [piece.ids.length > 1 ? "Tokens" : "Token", piece.ids.join(", ")],
    piece.logprob !== null && ["Log-prob", figure(piece.logprob, 4)],
    piece.logprob !== null && ["Probability", `${figure(100 * Math.exp(piece.logprob))}%`],
    piece.advantage !== null && ["Advantage", figure(piece.advantage, 4)],
  ].filter(Boolean));
}

function drawTranscript(run, episode, shadeBy) {
  if (!episode) return fill($("transcript"), el("p.empty", "No episode matches."));
  const { colour, key } = shading(run, episode, shadeBy);
  let turn = 0;
  const rows = episode.parts.map((part, index) => {
    const label = part.action ? `Turn ${++turn}` : part.branch ? "Context" : index ? "Observation" : "Prompt";
    let body = tokens(run, part, colour);
    if (!part.action && part.pieces.length > FOLDED) {
      body = el("details", el("summary", `${textOf(run, [part]).slice(0, 80)} …`), body);
    }
    const paid = part.action && el("span.paid", part.reward === null ? "no reward" : ["reward ", el("b", figure(part.reward))]);
    const who = el("span.who", label);
    if (part.version != null) who.title = `Sampled by policy version ${part.version}`;
    return [
      part.branch && el("div.branch", "The history was rewritten: the model sees nothing above this line"),
      el(part.action ? "div.part.action" : "div.part", who, body, paid),
    ];
  });
  const sampled = sum(actionsOf(episode).flatMap((part) => part.pieces.map((i) => run.pieces[i][1].length)));
  const about = `step ${episode.step} · group ${episode.group ?? "–"} · ${count(turn, "turn")} · ${count(sampled, "sampled token")}`;
  fill(
    $("transcript"),
    el("div.about", el("h3", `Reward ${figure(episode.reward)}`), el("small", about), badges(episode), el("div.key", key)),
    episode.error && el("p.error", episode.error),
    rows,
    el("dl", episode.facts.map(([name, value]) => el("div", el("dt", name), el("dd", value)))),
  );
}
