// Names a conversation by its opening, which every later turn repeats.
import crypto from "crypto";

const USER_TURNS = Number(process.env.OPENING_USER_TURNS || 1);
const COMPLETION_LENGTH = 8192;

// Only the words: clients move `cache_control` from turn to turn, and wrap text in parts.
function words(content) {
  if (!Array.isArray(content)) return content || "";
  return content.map((part) => part.text || JSON.stringify(part)).join("");
}

function opening(body) {
  const turns = body.messages || body.input;
  if (!turns) return body.prompt.slice(0, COMPLETION_LENGTH);
  const said = [words(body.system || body.instructions)];
  if (typeof turns === "string") return said.concat(turns);
  for (let at = 0, users = 0; at < turns.length && users < USER_TURNS; at++) {
    said.push(words(turns[at].content));
    if (turns[at].role === "user") users++;
  }
  return said;
}

function name(request) {
  try {
    const body = JSON.parse(request.requestText);
    return JSON.stringify([body.model, body.cache_salt, body.prompt_cache_key || opening(body)]);
  } catch (error) {
    return request.variables.request_id; // No conversation, so any host will do.
  }
}

function route(request) {
  // Keyed, so that nobody can test a guess at a prompt against the router's log.
  const hash = crypto.createHmac("sha256", process.env.SESSION_SECRET);
  request.variables.session = hash.update(request.headersIn["x-session-id"] || name(request)).digest("hex");
  request.internalRedirect("@router");
}

export default { route };
